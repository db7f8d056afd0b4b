/* Finds out which version of CPython a binary holds, without running it. */
#pragma once
#include "agent/runtimes/image.h"

struct python_version {
    int major, minor, patch; /* Each is -1 if it is unknown. */
    bool is_preview;         /* An alpha or beta release, whose structs may still change. */
    bool is_free_threaded;
    bool is_described; /* _PyRuntime starts with a _Py_DebugOffsets. */
};

/* `runtime_addr` is the ELF address of _PyRuntime, or 0 if there is none. */
struct python_version python_find_version(const struct image *image, uint64_t runtime_addr);
