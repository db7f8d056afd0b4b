/* A second, packed form of _stacks, which reports read many times faster. It is derived from the
 * rows, and a reader takes from them whatever a page lacks. Call these inside a transaction.
 *
 * A page holds the stacks of a range of ids, sorted from their outermost location, so that each
 * only adds a few locations to a part of the one before. An entry is varints: the id within the
 * page; the ending; the number of outer locations kept from the previous entry; the number of
 * locations added; and those, outermost first. */
#pragma once
#include "collector/store/sqlite/db.h"

enum {
    STACK_PAGE_IDS = 1 << 15
};

/* Packs the pages that the ids after the first, up to the second, have filled. */
void stack_pages_add(struct db *db, int64_t after_id, int64_t last_id);

/* Packs the first page from *page on anew if many of its stacks have gone, and moves past it.
 * Returns false if there is none. */
bool stack_pages_shrink(struct db *db, int64_t *page);
