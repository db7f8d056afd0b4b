/* Reads a variable that thread_local_find has found. Only the steps of a walk include this. */
#pragma once
#include "agent/runtimes/thread_local.h"
#include "agent/runtimes/walk_read.h"

/* Returns the thread's block for a module, or 0 if it has none yet. The second word at the thread
 * pointer is the dynamic thread vector. musl keeps its length in entry 0. glibc has entries of two
 * words, keeps the length in entry -1, and marks a block that is not yet allocated with -1. */
WALK_INLINE uint64_t thread_local_block(struct walk *walk, uint64_t module, bool is_musl)
{
    uint64_t vector = walk_u64(walk, walk->thread_pointer + 8);
    if (module == 0 || module > walk_u64(walk, is_musl ? vector : vector - 16))
        return 0;
    uint64_t block = walk_u64(walk, vector + module * (is_musl ? 8 : 16));
    return block == UINT64_MAX ? 0 : block;
}

/* Returns the sampled thread's value of a 64-bit variable, or 0 if the thread has no copy of it. */
WALK_INLINE uint64_t walk_thread_local(struct walk *walk,
                                       const struct thread_local_variable *variable)
{
    if (variable->model == THREAD_LOCAL_FIXED)
        return walk_u64(walk, walk->thread_pointer + variable->place);
    uint64_t place = walk->target.load_bias + variable->place;
    if (variable->model == THREAD_LOCAL_OFFSET)
        return walk_u64(walk, walk->thread_pointer + walk_u64(walk, place));
    if (variable->model == THREAD_LOCAL_DESCRIPTOR) {
        /* Its argument is a negative offset, or points to a module's number and an offset. */
        place = walk_u64(walk, place + 8);
        if ((int64_t)place < 0)
            return walk_u64(walk, walk->thread_pointer + place);
    }
    uint64_t block = thread_local_block(walk, walk_u64(walk, place), variable->is_musl);
    return block ? walk_u64(walk, block + walk_u64(walk, place + 8)) : 0;
}
