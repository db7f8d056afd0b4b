/* Finds the companion files that recorded binaries lack, where the tools that built them put them.
 *
 * These paths come from the binaries, so the collector must not open them. `farstack` runs as the
 * user who chose to profile those binaries, and takes only a file with the right id or CRC. */
#pragma once
#include "collector/cli/program.h"
#include "shared/base/map.h"

struct nearby {
    const char *root;       /* Where the binaries' file system lies; NULL for here. */
    struct arguments paths; /* What the latest search found. */
    struct map seen;        /* The needs that earlier searches looked at. */
};

void nearby_deinit(struct nearby *nearby);
bool nearby_search(struct nearby *nearby, const char *data_dir, struct error *err);
