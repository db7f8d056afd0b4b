/* Gives a batch's stacks their ids, storing the new ones with their locations and binaries.
 * It belongs to the writer's thread, and works inside its transactions.
 *
 * Only memory knows which stacks exist: an index on disk would cost a random page write for each
 * new one. A stack that the cache has forgotten is stored again under a new id. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

struct stack_table;

/* Borrows db, and learns the newest stacks from it. */
struct stack_table *stack_table_create(struct db *db);
void stack_table_destroy(struct stack_table *table); /* Accepts NULL. */

/* The ids, indexed like batch->stacks and valid until the next call. */
const int64_t *stack_table_intern(struct stack_table *table, const struct sample_batch *batch);
/* Call before ending a transaction, even a failed one. Returns whether it added locations. */
bool stack_table_flush(struct stack_table *table);
/* Call after a rollback, which makes remembered ids wrong. */
void stack_table_forget(struct stack_table *table);

/* Deletes the stack unless _totals has it. */
void stack_table_delete_unused(struct stack_table *table, int64_t stack_id);
/* No stack may have the location, and no location the binary. */
void stack_table_delete_location(struct stack_table *table, int64_t location_id);
void stack_table_delete_binary(struct stack_table *table, int64_t binary_row);
