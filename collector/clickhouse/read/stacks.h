/* Fetches stacks and their names from ClickHouse, and gives them to a builder. Failures stick to
 * the client. One thread at a time. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/builder.h"

/* All zeroes is an empty set. */
struct fleet_stacks {
    ARRAY(struct fleet_stack {
        uint64_t id;
        struct cost cost;
        size_t first_location; /* Leaf first. */
        uint32_t depth;        /* 0 until it is fetched. */
        uint32_t built;        /* As the builder numbered it. */
        enum stack_ending ending;
    })
    list;
    struct map numbers; /* By id, the index in the list plus one. */
};

void fleet_stacks_add(struct fleet_stacks *stacks, uint64_t id, struct cost cost);
void fleet_stacks_deinit(struct fleet_stacks *stacks);

/* Reorders the list. days is a condition that the stacks' rows meet. With adds_costs, the builder
 * gets them as those of group 0. */
void fleet_stacks_build(struct fleet_stacks *stacks, struct clickhouse *client, const char *days,
                        struct builder *builder, bool adds_costs);
