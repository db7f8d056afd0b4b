/* The part of a walk (stack_tree.h) that reads the rows of _stacks. */
#pragma once
#include "collector/store/sqlite/stack_tree.h"

struct stack_rows; /* Memory that is reused from one generation to the next. */

/* Visits the walk's ids from index `first` up to `end`, which are in one generation. *reader_slot
 * must be NULL at the first call. */
void stack_rows_walk(struct stack_rows **reader_slot, struct stack_walk *walk, size_t first,
                     size_t end);
void stack_rows_destroy(struct stack_rows *reader); /* Accepts NULL. */
