#include "agent/runtimes/java/block_cache.h"

#include <string.h>

static bool read_cached(struct process_memory *memory, uint64_t runtime_addr, void *out,
                        size_t size)
{
    struct block_cache *cache = (struct block_cache *)memory;
    uint64_t number = runtime_addr / BLOCK_CACHE_BLOCK_BYTES;
    size_t offset = runtime_addr % BLOCK_CACHE_BLOCK_BYTES, slot = number % BLOCK_CACHE_BLOCKS;
    if (size > BLOCK_CACHE_BLOCK_BYTES - offset)
        return cache->source->read(cache->source, runtime_addr, out, size);
    if (cache->numbers[slot] != number + 1) {
        cache->numbers[slot] = 0;
        if (!cache->source->read(cache->source, runtime_addr - offset, cache->blocks[slot],
                                 BLOCK_CACHE_BLOCK_BYTES))
            return false;
        cache->numbers[slot] = number + 1;
    }
    memcpy(out, cache->blocks[slot] + offset, size);
    return true;
}

void block_cache_init(struct block_cache *cache, struct process_memory *source)
{
    cache->memory = (struct process_memory){read_cached, -1};
    cache->source = source;
    memset(cache->numbers, 0, sizeof cache->numbers);
}
