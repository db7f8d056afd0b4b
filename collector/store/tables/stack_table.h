/* Assigns ids to the stacks of a batch, and stores the new ones with their locations and binaries.
 * Only the writer thread uses it, inside transactions.
 *
 * Known stacks are recognised only by a cache in memory, because an index on disk would cost a
 * random page write for each new stack. A stack that has been evicted from the cache is stored
 * again under a new id. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

struct stack_table;

/* Borrows db, and fills the cache with the newest stacks in it. */
struct stack_table *stack_table_create(struct db *db);
void stack_table_destroy(struct stack_table *table); /* Accepts NULL. */

/* Returns the ids in the order of batch->stacks. The array is valid until the next call. */
const int64_t *stack_table_intern(struct stack_table *table, const struct sample_batch *batch);
/* Writes the buffered rows. Call it before ending any transaction, even a failed one. Returns
 * whether the transaction added locations. */
bool stack_table_flush(struct stack_table *table);
/* Discards the cached ids that a rollback has made invalid. */
void stack_table_forget(struct stack_table *table);

/* Deletes the stack if it has no row in _totals, which means that no sample uses it. */
void stack_table_delete_unused(struct stack_table *table, int64_t stack_id);
/* Deletes a location and its frames. No stack may still use the location. */
void stack_table_delete_location(struct stack_table *table, int64_t location_id);
/* Deletes a binary. It must have no locations left. */
void stack_table_delete_binary(struct stack_table *table, int64_t binary_row);
