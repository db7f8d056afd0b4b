#include "agent/runtimes/runtime.h"

static bool identify(const struct image *image, struct runtime_build *out)
{
    (void)image, (void)out;
    return false;
}

const struct runtime java_runtime = {"java", LANGUAGE_JAVA, identify};
