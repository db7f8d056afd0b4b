#include "agent/runtimes/runtime.h"

static bool identify(const struct image *image, struct runtime_build *out)
{
    (void)image, (void)out;
    return false;
}

const struct runtime node_runtime = {"node", LANGUAGE_JAVASCRIPT, identify};
