/* The extent and cost of each node's subtree in a profile. One thread at a time.
 *
 * In preorder a subtree is a range of nodes, so its cost is the difference of two running sums over
 * the samples. Those are far fewer than the nodes. */
#pragma once
#include "collector/profile/profile.h"

struct subtrees {
    struct subtree {
        uint32_t end;            /* The node after the last descendant. */
        uint32_t samples_before; /* Those of earlier nodes. */
    } * nodes;                   /* One more than the profile has. */
    struct running_sum {
        unsigned __int128 count, weight;
    } * sums;
};

void subtrees_init(struct subtrees *subtrees, const struct profile *profile);
void subtrees_deinit(struct subtrees *subtrees); /* Accepts zeroes. */

static inline struct cost subtrees_cost(const struct subtrees *subtrees, uint32_t node)
{
    const struct subtree *top = &subtrees->nodes[node];
    const struct running_sum *first = &subtrees->sums[top->samples_before];
    const struct running_sum *end = &subtrees->sums[subtrees->nodes[top->end].samples_before];
    return (struct cost){(uint64_t)MIN(end->count - first->count, INT64_MAX),
                         (uint64_t)MIN(end->weight - first->weight, INT64_MAX)};
}
