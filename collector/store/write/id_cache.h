/* Remembers row ids by the hash of their contents, and within a budget forgets the least recently
 * used. It starts small and grows on demand. One thread at a time. */
#pragma once
#include "shared/base/map.h"

struct id_cache {
    struct id_cache_set *sets;
    size_t set_count, max_sets;
};

void id_cache_init(struct id_cache *cache, size_t max_bytes);
void id_cache_deinit(struct id_cache *cache);
void id_cache_clear(struct id_cache *cache);
void id_cache_forget_above(struct id_cache *cache, int64_t id);

/* Keys must be hashes. An absent key gives 0, and putting 0 does nothing. */
int64_t id_cache_get(struct id_cache *cache, struct map_key key);
void id_cache_put(struct id_cache *cache, struct map_key key, int64_t id);
/* Forgets the key if it has that id. */
void id_cache_remove(struct id_cache *cache, struct map_key key, int64_t id);
/* Starts loading the memory that a get of this key will need. */
void id_cache_prefetch(const struct id_cache *cache, struct map_key key);
