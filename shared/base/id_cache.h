/* A cache from hashes to nonzero ids, with a memory budget. It starts small and grows on demand.
 * Once it has reached its budget, it evicts entries that have not been used recently. Use it from
 * one thread at a time.
 *
 * This is a set-associative table and not a pair of generations of `struct map`, because it keeps
 * about twice the entries in the same memory, and a miss makes the store write a stack twice. With
 * 48 MiB and uniformly random lookups (x86-64, -O2, with prefetching), the two compared like this:
 *
 *     distinct keys    this table            two maps
 *     100,000          0% misses, 27 ns      0% misses, 22 ns
 *     1,000,000        0% misses, 50 ns      11% misses, 115 ns
 *     2,000,000        8% misses, 80 ns      48% misses, 139 ns */
#pragma once
#include "shared/base/map.h"

struct id_cache {
    struct id_cache_set *sets;
    size_t set_count, max_sets;
};

void id_cache_init(struct id_cache *cache, size_t max_bytes);
void id_cache_deinit(struct id_cache *cache);
void id_cache_clear(struct id_cache *cache);
/* Removes every entry whose id is stale. */
void id_cache_forget(struct id_cache *cache, bool (*is_stale)(const void *context, int64_t id),
                     const void *context);

/* Returns the key's id, or 0 if the key is absent. Keys must already be hashes, because their low
 * bits choose the set. */
int64_t id_cache_get(struct id_cache *cache, struct map_key key);
/* Adds a key that is not in the cache. Does nothing if the id is 0. */
void id_cache_put(struct id_cache *cache, struct map_key key, int64_t id);
/* Removes the key if it maps to that id. */
void id_cache_remove(struct id_cache *cache, struct map_key key, int64_t id);
/* Starts loading the memory that a lookup of this key will read. */
void id_cache_prefetch(const struct id_cache *cache, struct map_key key);
