/* Reads the stacks that have samples into a builder. */
#pragma once
#include "collector/profile/builder.h"
#include "collector/store/read/id_array.h"
#include "collector/store/read/reader.h"

struct stack_sum {
    struct cost cost;
    uint32_t stack; /* As the builder numbered it. */
    bool is_read;
};

/* sums holds a stack_sum for each id, made of so many rows. With adds_costs, the builder gets them
 * as those of group 0.
 */
void read_stacks(struct reader *reader, struct builder *builder, struct id_array *sums,
                 uint64_t sample_rows, bool adds_costs);
