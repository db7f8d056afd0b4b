/* Assigns ids to stacks, and stores the new ones in the form that sqlite/stack_tree.h describes.
 * Only the writer thread uses it, inside transactions.
 *
 * Known stacks, and the bases for new ones, are found only by caches in memory, because an index on
 * disk would cost a random page write for each new stack. A stack that has been evicted from the
 * cache is stored again under a new id. */
#pragma once
#include "collector/store/sqlite/stack_tree.h"

struct stack_table;

struct stack_table *stack_table_create(struct db *db); /* Borrows db. */
void stack_table_destroy(struct stack_table *table);   /* Accepts NULL. */
/* Fills the cache with the newest stacks. */
void stack_table_warm(struct stack_table *table);

int64_t stack_table_last_id(const struct stack_table *table);
/* Returns the ids in the order of batch->stacks. The array is valid until the next call. */
const int64_t *stack_table_intern(struct stack_table *table, const struct sample_batch *batch,
                                  const int64_t *location_ids);
/* Stores a stack, outermost location first, under an id that is higher than all before. `kind`
 * may have the bit STACK_MAY_HAVE_LANGUAGE. */
void stack_table_restore(struct stack_table *table, int64_t id, unsigned kind,
                         const uint64_t *locations, size_t depth);
/* Writes the buffered rows. Call it before ending any transaction, even a failed one. */
void stack_table_flush(struct stack_table *table);
/* Adds the newest stacks to their page (sqlite/stack_page.h) early, if they are many. Call it when
 * no more will come. */
void stack_table_pack_newest(struct stack_table *table);
/* Discards the cached ids that a rollback has made invalid. */
void stack_table_forget(struct stack_table *table);

/* Deletes stacks that no sample uses. The ids must be sorted. A row that others may build on only
 * disappears from the views, until stack_table_clean_generation finds it unneeded. */
void stack_table_delete(struct stack_table *table, const id_list *ids);
/* Deletes or shortens those rows, in the generation that starts at first_id. Adds the locations
 * that the generation still uses to a set (id_set.h), and returns the highest id that it read. */
int64_t stack_table_clean_generation(struct stack_table *table, int64_t first_id,
                                     struct map *used_locations);
