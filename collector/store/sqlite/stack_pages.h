/* Maintains _stack_pages, a packed copy of _stacks that reports read many times faster. The rows of
 * _stacks stay authoritative: a reader falls back on them for any stack that is not in a page. Call
 * these functions inside a transaction.
 *
 * A page holds the stacks of one range of ids. They are sorted by ending and then by their
 * locations from the outermost inward, so that each stack shares most of its callers with the
 * previous one. An entry consists of these varints: the stack's id within the page, its ending, the
 * number of outer locations that it shares with the previous entry, the number of locations that it
 * adds, and the ids of the added locations, outermost first. */
#pragma once
#include "collector/store/sqlite/db.h"

#define STACK_PAGE_IDS (1 << 15)

/* Writes the pages of packed stacks that the new stack ids after_id + 1 to last_id have filled. */
void stack_pages_add(struct db *db, int64_t after_id, int64_t last_id);

/* Finds the first page numbered *page or higher, repacks it if a quarter of its stacks have been
 * deleted, and sets *page to the number after it. Returns false if there is no such page. */
bool stack_pages_shrink(struct db *db, int64_t *page);
