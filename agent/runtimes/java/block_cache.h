/* Serves many small reads of a process from a few blocks, because each read is a system call. It
 * never reads a block again, so it suits only one short job. */
#pragma once
#include "agent/process/memory.h"

enum {
    BLOCK_CACHE_BLOCKS = 16,
    BLOCK_CACHE_BLOCK_BYTES = 2048,
};

struct block_cache {
    struct process_memory memory; /* Read through this. */

    /* Private. */
    struct process_memory *source;
    uint64_t numbers[BLOCK_CACHE_BLOCKS]; /* One more than each block's number, or 0. */
    uint8_t blocks[BLOCK_CACHE_BLOCKS][BLOCK_CACHE_BLOCK_BYTES];
};

/* Starts with an empty cache. It needs no cleanup. */
void block_cache_init(struct block_cache *cache, struct process_memory *source);
