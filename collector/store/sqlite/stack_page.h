/* Keeps _stack_pages, a compressed copy of the stacks of each generation, in the order in which a
 * walk visits them. Reading a row of _stacks costs SQLite more than all else that a report does
 * with a stack, so a walk that needs many stacks of a generation reads its page instead. The rows
 * stay authoritative: any page may be missing. Call these functions inside a transaction.
 *
 * A page is a zstd frame. It starts with each stack's slot (its id's position within the
 * generation) in three bytes. For each stack, these varints follow: its kind, how many outer
 * locations it shares with the previous stack, how many it adds, and the ids of those, outermost
 * first. */
#pragma once
#include "collector/store/sqlite/stack_tree.h"

/* A page is written anew each time its generation has grown by this many ids. */
#define STACK_PAGE_STEP (STACK_GENERATION / 4)

/* Writes the page of the generation that starts at first_id, with its stacks below end_id. It does
 * nothing if the page reaches that far already, unless a quarter of its stacks are gone. */
void stack_page_update(struct db *db, int64_t first_id, int64_t end_id);

/* Takes the walk's ids from index `first` up to `end`, which are in one generation. If enough of
 * them are in its page, this visits those. Returns the index of the first that it has not visited.
 */
size_t stack_page_walk(struct stack_walk *walk, size_t first, size_t end);
