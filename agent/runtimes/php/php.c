#include "agent/runtimes/runtime.h"

static bool identify(const struct image *image, struct runtime_build *out)
{
    (void)image, (void)out;
    return false;
}

const struct runtime php_runtime = {"php", LANGUAGE_PHP, identify};
