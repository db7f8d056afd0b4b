/* Assigns ids to the locations of a batch, and stores the new ones with their binaries. Only the
 * writer thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/frame_table.h"

struct location_table {
    struct db *db;
    struct function_table *functions;
    struct id_cache locations, binaries;
    struct id_index index;
    bool has_added; /* The open transaction has added locations. */

    /* Scratch arrays. All but `missed` are indexed like the current batch's arrays of that kind. */
    ARRAY(int64_t) binary_rows, ids;
    ARRAY(struct map_key) keys;
    ARRAY(struct missed_location {
        struct location_row row;
        size_t index;
    })
    missed;
};

/* Borrows `functions`. */
void location_table_init(struct location_table *table, struct function_table *functions);
void location_table_deinit(struct location_table *table);
/* Discards the cached ids that a rollback has made invalid. */
void location_table_forget(struct location_table *table);
/* Call it before ending a transaction. Returns whether the transaction added locations. */
bool location_table_flush(struct location_table *table);

/* Returns the ids in the order of batch->locations. The array is valid until the next call. Stacks
 * that use new locations must get ids of at least next_stack_id. */
const int64_t *location_table_intern(struct location_table *table, const struct sample_batch *batch,
                                     int64_t next_stack_id);
/* Records a location whose frames the caller has written. Its id must be the highest so far. */
void location_table_restore(struct location_table *table, int64_t id, struct location_row row);

/* Deletes locations and their frames. The ids must be sorted, and no stack may use them. */
void location_table_delete(struct location_table *table, const uint64_t *ids, size_t count);
/* Deletes a binary. It must have no locations left. */
void location_table_delete_binary(struct location_table *table, int64_t binary_row);
