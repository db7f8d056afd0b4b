/* An exact index from keys to row ids, kept in packed maps. Only the writer thread uses it, inside
 * transactions.
 *
 * New keys are scattered over the whole index, so writing each at once would change a page for
 * each. They gather in memory instead, and are written together. The owner stores the highest id
 * that was written. After a start or a rollback it puts the newer rows in again. */
#pragma once
#include "collector/store/sqlite/packed_map.h"

/* Set `db`, and zero the rest. */
struct id_index {
    struct db *db;
    bool is_loaded; /* The owner sets this once it has put in the rows that are not written yet. */
    bool is_bypassed; /* It knows only recent keys, and leaves the disk alone. */
    struct map unwritten;
    /* The map that was searched last, or 0, and whether it has nothing on the disk. */
    int64_t last_map;
    bool is_last_map_empty;
    ARRAY(struct index_change {
        uint64_t map;
        struct packed_entry entry;
    })
    changes;
};

/* Frees the index's memory, and clears is_loaded. The index can then be used again. */
void id_index_reset(struct id_index *index);
/* Returns the key's id, or 0. `map` comes from packed_map_of. */
int64_t id_index_get(struct id_index *index, int64_t map, uint64_t key);
/* Adds a key that is absent. */
void id_index_put(struct id_index *index, int64_t map, uint64_t key, int64_t id);
/* Removes a key if it has this id. Call id_index_finish_removing before any other function. */
void id_index_remove(struct id_index *index, int64_t map, uint64_t key, int64_t id);
void id_index_finish_removing(struct id_index *index);
/* Writes the new keys if there are at least that many, and returns whether it did. */
bool id_index_write(struct id_index *index, size_t least_keys);
