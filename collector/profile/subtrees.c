#include "collector/profile/subtrees.h"

void subtrees_init(struct subtrees *subtrees, const struct profile *profile)
{
    uint32_t count = (uint32_t)profile->nodes.count, through = (uint32_t)profile->samples.count;
    struct subtree *nodes = subtrees->nodes = NEW_ARRAY(struct subtree, count + 1);
    struct running_sum *sums = subtrees->sums = NEW_ARRAY(struct running_sum, through + 1);

    /* A counting sort. A node first has its own number of samples, then that through it. */
    ARRAY_EACH (sample, profile->samples)
        nodes[sample->stack].samples_before++;
    nodes[count].samples_before = through;
    for (uint32_t node = count; node-- > 0;) {
        uint32_t own = nodes[node].samples_before, end = MAX(nodes[node].end, node + 1);
        nodes[node] = (struct subtree){end, through};
        through -= own;
        struct subtree *parent = &nodes[profile->nodes.items[node].parent];
        parent->end = MAX(parent->end, end);
    }
    ARRAY_EACH (sample, profile->samples)
        sums[nodes[sample->stack].samples_before--] =
            (struct running_sum){sample->cost.count, sample->cost.weight};
    for (size_t i = 0; i < profile->samples.count; i++) {
        sums[i + 1].count += sums[i].count;
        sums[i + 1].weight += sums[i].weight;
    }
}

void subtrees_deinit(struct subtrees *subtrees)
{
    free(subtrees->nodes);
    free(subtrees->sums);
}
