#include "shared/base/id_cache.h"

#include "shared/base/memory.h"

enum {
    WAYS = 16,
    FIRST_SET_COUNT = 64,
    /* Only the start of a set is prefetched, as its later entries are mostly empty or rarely
     * used. */
    PREFETCHED_BYTES = 3 * CACHE_LINE_BYTES,
};

/* A key's hash selects one set, and the key may be in any of that set's slots, or "ways". The most
 * recently used entry comes first, and the empty slots come last. */
struct id_cache_set {
    struct map_entry ways[WAYS];
};

void id_cache_init(struct id_cache *cache, size_t max_bytes)
{
    *cache = (struct id_cache){.max_sets = max_bytes / sizeof(struct id_cache_set)};
    id_cache_clear(cache);
}

void id_cache_deinit(struct id_cache *cache)
{
    free(cache->sets);
    cache->sets = NULL;
}

void id_cache_clear(struct id_cache *cache)
{
    free(cache->sets);
    cache->sets = NEW_ARRAY(struct id_cache_set, FIRST_SET_COUNT);
    cache->set_count = FIRST_SET_COUNT;
}

void id_cache_forget(struct id_cache *cache, bool (*is_stale)(const void *context, int64_t id),
                     const void *context)
{
    for (struct id_cache_set *set = cache->sets; set < cache->sets + cache->set_count; set++) {
        size_t kept = 0;
        for (size_t way = 0; way < WAYS && set->ways[way].value; way++) {
            struct map_entry entry = set->ways[way];
            set->ways[way].value = 0;
            if (!is_stale(context, (int64_t)entry.value))
                set->ways[kept++] = entry;
        }
    }
}

static struct map_entry *ways_of(const struct id_cache *cache, struct map_key key)
{
    return cache->sets[key.low & (cache->set_count - 1)].ways;
}

/* Stores the entry in the first slot. The slots before index `way` shift up and overwrite it. */
static void promote(struct map_entry *ways, size_t way, struct map_entry entry)
{
    memmove(&ways[1], &ways[0], way * sizeof(*ways));
    ways[0] = entry;
}

int64_t id_cache_get(struct id_cache *cache, struct map_key key)
{
    struct map_entry *ways = ways_of(cache, key);
    for (size_t way = 0; way < WAYS && ways[way].value; way++) {
        if (ways[way].key.low == key.low && ways[way].key.high == key.high) {
            if (way > 0)
                promote(ways, way, ways[way]);
            return (int64_t)ways[0].value;
        }
    }
    return 0;
}

static void grow(struct id_cache *cache)
{
    struct id_cache_set *old_sets = cache->sets;
    size_t old_count = cache->set_count;
    cache->set_count *= 2;
    cache->sets = NEW_ARRAY(struct id_cache_set, cache->set_count);
    for (size_t set = 0; set < old_count; set++) {
        size_t filled[2] = {0}; /* The sizes so far of the two sets that this one splits into. */
        for (size_t way = 0; way < WAYS && old_sets[set].ways[way].value; way++) {
            struct map_entry entry = old_sets[set].ways[way];
            ways_of(cache, entry.key)[filled[(entry.key.low & old_count) != 0]++] = entry;
        }
    }
    free(old_sets);
}

void id_cache_put(struct id_cache *cache, struct map_key key, int64_t id)
{
    if (id == 0)
        return;
    /* The cache grows instead of evicting for as long as its memory limit allows. Some set is
     * usually full by the time that the whole cache is a third full. */
    while (ways_of(cache, key)[WAYS - 1].value && cache->set_count * 2 <= cache->max_sets)
        grow(cache);
    promote(ways_of(cache, key), WAYS - 1, (struct map_entry){key, (uint64_t)id});
}

void id_cache_remove(struct id_cache *cache, struct map_key key, int64_t id)
{
    if (id_cache_get(cache, key) != id)
        return;
    struct map_entry *ways = ways_of(cache, key); /* The lookup moved the entry to the front. */
    memmove(&ways[0], &ways[1], (WAYS - 1) * sizeof(*ways));
    ways[WAYS - 1].value = 0;
}

void id_cache_prefetch(const struct id_cache *cache, struct map_key key)
{
    const char *set = (const char *)ways_of(cache, key);
    for (size_t offset = 0; offset < PREFETCHED_BYTES; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(set + offset);
}
