/* Fetches stacks and their frames from ClickHouse, and gives them to a builder. Failures are
 * recorded in the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/builder.h"

/* The stacks that have selected samples. A zeroed struct is an empty list. */
struct selected_stacks {
    ARRAY(struct selected_stack {
        uint64_t id;
        struct cost cost;
        /* selected_stacks_build sets the other members. */
        size_t first_location; /* Where its locations start in a list private to stacks.c. */
        uint32_t depth;
        uint32_t built; /* What builder_end_stack returned for it. */
        enum stack_ending ending;
    })
    list;
};

/* Fetches the stacks from the partitions of a range of days, and builds them. Sorts the list. */
void selected_stacks_build(struct selected_stacks *stacks, struct clickhouse *client,
                           uint32_t first_day, uint32_t last_day, struct builder *builder);
