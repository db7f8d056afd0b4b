/* Reads the stacks that have selected samples into a builder. Failures are recorded in the db. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/store/read/id_array.h"
#include "collector/store/sqlite/db.h"

struct stack_sum {
    struct cost cost; /* The sum of the stack's selected samples. */
    float variance;   /* The sum for those of them that are thinned. */
    uint32_t stack;   /* Its node in the call tree, from builder_end_stack. */
};

/* Reads every stack whose entry in `sums`, an array of struct stack_sum, has a cost. */
void stack_reader_run(struct db *db, struct builder *builder, struct id_array *sums);
