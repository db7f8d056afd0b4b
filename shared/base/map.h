/* An open-addressing hash table from 128-bit keys to nonzero 64-bit values.
 *
 * Entries are stored inline, so per-sample code neither allocates nor chases pointers, and the
 * memory in use is known exactly. A zeroed struct is an empty map. A map is not thread-safe. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct map_key {
    uint64_t high, low;
};

struct map_entry {
    struct map_key key;
    uint64_t value; /* 0 marks a free entry. */
};

struct map {
    struct map_entry *entries;
    size_t count, capacity;
};

#define MAP_KEY(a, b) ((struct map_key){(uint64_t)(a), (uint64_t)(b)})

/* The map must not change during the loop. */
#define MAP_EACH(entry, map)                                             \
    for (struct map_entry *entry = map_next(map, NULL); (entry) != NULL; \
         (entry) = map_next(map, entry))

/* These make a key from longer data with a 128-bit hash, which we assume never collides. */
struct map_key map_key_of_bytes(const void *bytes, size_t size);
struct map_key map_key_of_string(const char *text);

/* Scrambles the bits of a word, with the finalizer of splitmix64. */
static inline uint64_t hash_word(uint64_t word)
{
    word = (word ^ (word >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    word = (word ^ (word >> 27)) * UINT64_C(0x94d049bb133111eb);
    return word ^ (word >> 31);
}

/* Returns the key of a sequence of words, given the key of all of them but the last. */
static inline struct map_key map_key_extend(struct map_key key, uint64_t word)
{
    return MAP_KEY(hash_word(key.high + word + 1), hash_word(~key.low ^ word));
}

void map_deinit(struct map *map);
void map_clear(struct map *map); /* Removes all entries but keeps the memory. */
size_t map_bytes(const struct map *map);
struct map_entry *map_next(const struct map *map, struct map_entry *previous);

uint64_t map_get(const struct map *map, struct map_key key); /* Returns 0 if the key is absent. */
/* Returns a pointer to the key's value, and adds the key if it is absent. A new key's value is 0,
 * and the caller must store a nonzero value before it uses the map again. */
uint64_t *map_slot(struct map *map, struct map_key key);
/* Starts loading the memory that looking up the key will need. */
void map_prefetch(const struct map *map, struct map_key key);
void map_remove(struct map *map, struct map_key key);

static inline void map_put(struct map *map, struct map_key key, uint64_t value)
{
    *map_slot(map, key) = value;
}

static inline void *map_pointer(uint64_t value)
{
    return (void *)(uintptr_t)value;
}

static inline void *map_get_pointer(const struct map *map, struct map_key key)
{
    return map_pointer(map_get(map, key));
}

static inline void map_put_pointer(struct map *map, struct map_key key, const void *pointer)
{
    map_put(map, key, (uintptr_t)pointer);
}
