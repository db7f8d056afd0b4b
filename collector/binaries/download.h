/* Downloads run in the collector's own process, so there is no child to start. */
#pragma once

static inline void download_main(int argc, char **argv)
{
    (void)argc, (void)argv;
}
