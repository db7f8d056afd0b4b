/* Sorted maps from an integer to a count and a weight, packed into the rows of _maps. They hold the
 * indexes and sums that no view reads, in one to eight bytes an entry where a table takes about 20.
 * Call these functions inside a transaction.
 *
 * A row is a page of up to about 640 bytes, with the entries from its first_key up to the next
 * page's. All numbers in it are varints. It starts with a unit. Each entry is count * 4 + flags,
 * then its key minus the previous key (at first, minus first_key), and then its weight. Flag 1 says
 * that the difference is 1 and is left out. Flag 2 says the same of a weight that is count * unit.
 */
#pragma once
#include "collector/store/sqlite/db.h"

/* The numbers are stored, so only append. */
enum map_kind {
    MAP_LOCATIONS,  /* For each binary * 2 + is_return, maps an address to a location id. */
    MAP_NAMES,      /* Maps a hash of a function's name and module to its name id. */
    MAP_STACK_SUMS, /* For each event, maps a stack id to the sums of its samples. */
    MAP_NAMED_SUMS, /* For each event, maps a hash of a stack's names to those sums. */
    MAP_KIND_SUMS,  /* For each event, maps the `kind` column of _stacks to those sums. */
    MAP_KIND_LIMIT = 16,
};

/* Returns the number of the map of that kind for one binary or event. */
static inline int64_t packed_map_of(enum map_kind kind, int64_t owner)
{
    return owner * MAP_KIND_LIMIT + kind;
}

/* An index keeps its id in `count`. An absent entry is the same as one whose count is 0. */
struct packed_entry {
    uint64_t key;
    int64_t count, weight;
};
typedef ARRAY(struct packed_entry) packed_entries;

/* Sorts the entries by key, and adds up those with equal keys. */
void packed_entries_merge(packed_entries *entries);

/* Adds each change, which may be negative, to its key's entry, and overwrites the change with the
 * new sums. The keys must be sorted and distinct. */
void packed_map_add(struct db *db, int64_t map, struct packed_entry *changes, size_t count);
bool packed_map_is_empty(struct db *db, int64_t map);
/* Returns the key's count, or 0 if it is absent. */
int64_t packed_map_get(struct db *db, int64_t map, uint64_t key);
/* Appends the entries of the current row of a query for first_key and entries in _maps. */
void packed_map_read_page(struct db *db, sqlite3_stmt *row, packed_entries *entries);
/* Appends the entries with keys from first_key through last_key, in order. */
void packed_map_read(struct db *db, int64_t map, uint64_t first_key, uint64_t last_key,
                     packed_entries *entries);
