/* Finds a thread-local variable of an x86-64 binary. A stripped binary does not name the variable,
 * so its place is taken from the code of an exported function that reads it. The forms of that code
 * are in "ELF Handling For Thread-Local Storage" and in the psABI. thread_local_read.h has the part
 * that runs in a walk. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct image;

enum thread_local_model {
    THREAD_LOCAL_FIXED,      /* `place` is the offset from the thread pointer. */
    THREAD_LOCAL_OFFSET,     /* `place` is the ELF address of that offset. */
    THREAD_LOCAL_MODULE,     /* It is that of a module's number and an offset in its block. */
    THREAD_LOCAL_DESCRIPTOR, /* It is that of a TLS descriptor. */
};

struct thread_local_variable {
    uint64_t place;
    uint32_t model;
    uint32_t is_musl;
};

/* Finds the first variable that a short exported function reads. */
bool thread_local_find(const struct image *image, const char *function,
                       struct thread_local_variable *out);
