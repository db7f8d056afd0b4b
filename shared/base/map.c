#include "shared/base/map.h"

#include <xxhash.h>

#include "shared/base/memory.h"

struct map_key map_key_of_bytes(const void *bytes, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(bytes, size);
    return MAP_KEY(hash.high64, hash.low64);
}

struct map_key map_key_of_string(const char *text)
{
    return map_key_of_bytes(text, strlen(text));
}

void map_deinit(struct map *map)
{
    free(map->entries);
    *map = (struct map){0};
}

void map_clear(struct map *map)
{
    if (map->count > 0)
        memset(map->entries, 0, map_bytes(map));
    map->count = 0;
}

size_t map_bytes(const struct map *map)
{
    return map->capacity * sizeof(struct map_entry);
}

struct map_entry *map_next(const struct map *map, struct map_entry *previous)
{
    for (size_t i = previous ? (size_t)(previous - map->entries) + 1 : 0; i < map->capacity; i++)
        if (map->entries[i].value)
            return &map->entries[i];
    return NULL;
}

static size_t home_of(const struct map *map, struct map_key key)
{
    uint64_t hash = (key.high * 0x9e3779b97f4a7c15 + key.low) * 0xd6e8feb86659fd93;
    hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93;
    return (hash >> 32) & (map->capacity - 1);
}

/* Returns the key's entry, or the free entry where the key would go. */
static struct map_entry *probe(const struct map *map, struct map_key key)
{
    for (size_t i = home_of(map, key);; i = (i + 1) & (map->capacity - 1)) {
        struct map_entry *entry = &map->entries[i];
        if (!entry->value || (entry->key.low == key.low && entry->key.high == key.high))
            return entry;
    }
}

uint64_t map_get(const struct map *map, struct map_key key)
{
    return map->count ? probe(map, key)->value : 0;
}

void map_prefetch(const struct map *map, struct map_key key)
{
    if (map->count)
        __builtin_prefetch(&map->entries[home_of(map, key)]);
}

static void grow(struct map *map)
{
    struct map larger = {.count = map->count, .capacity = MAX(map->capacity * 2, 16)};
    larger.entries = NEW_ARRAY(struct map_entry, larger.capacity);
    MAP_EACH (entry, map)
        *probe(&larger, entry->key) = *entry;
    free(map->entries);
    *map = larger;
}

uint64_t *map_slot(struct map *map, struct map_key key)
{
    if (map->count * 4 >= map->capacity * 3)
        grow(map);
    struct map_entry *entry = probe(map, key);
    if (!entry->value) {
        entry->key = key;
        map->count++;
    }
    return &entry->value;
}

void map_remove(struct map *map, struct map_key key)
{
    if (!map_get(map, key))
        return;
    /* A lookup stops at the first free entry, so a hole would hide the entries after it. Move back
     * each entry that a lookup could reach only by passing the hole. */
    size_t mask = map->capacity - 1;
    size_t hole = (size_t)(probe(map, key) - map->entries);
    for (size_t i = (hole + 1) & mask; map->entries[i].value; i = (i + 1) & mask) {
        if (((i - home_of(map, map->entries[i].key)) & mask) >= ((i - hole) & mask)) {
            map->entries[hole] = map->entries[i];
            hole = i;
        }
    }
    map->entries[hole].value = 0;
    map->count--;
}
