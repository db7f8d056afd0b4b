/* Walks the live stack of a stopped thread with libdwfl, as far as there is CFI that can be
 * trusted. It reads the mappings from /proc, and uses none of farstack's code for unwinding. */
#pragma once
#include <elfutils/libdwfl.h>

#include "shared/base/buffer.h"
#include "tests/tools/go_stacks.h"

struct walked_frame {
    uint64_t pc, sp;
};

struct walked_stack {
    ARRAY(struct walked_frame) frames; /* Leaf first. */
    /* How many frames lead to the root, or 0 while no root is known. Further frames are true too,
     * but a stack is whole without them. */
    size_t root_depth;
};

enum walk_ending {
    WALK_FINISHED, /* Running the thread would show no further callers. */
    WALK_STUCK,    /* The last frame has no usable CFI. */
};

struct cfi_walker {
    const struct tracee *tracee;
    char *maps; /* The executable lines of /proc/TID/maps, which the next fields describe. */
    ARRAY(struct code_mapping {
        uint64_t start, end, file_offset;
        char *path;
    })
    mappings;
    Dwfl *dwfl;
    struct go_runtime go;
    uint64_t initial_sp; /* Where the main thread's stack began. */
    struct walk *walk;   /* The walk in progress, for libdwfl's callbacks. */
};

void cfi_walker_deinit(struct cfi_walker *walker);
/* Reads the process's mappings again. */
void cfi_walker_refresh(struct cfi_walker *walker);
const struct code_mapping *cfi_walker_find(const struct cfi_walker *walker, uint64_t runtime_addr);

/* Appends the callers of the function that the thread is in, which is the stack's last frame. */
enum walk_ending cfi_walk(struct cfi_walker *walker, struct walked_stack *stack);
