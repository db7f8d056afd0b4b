/* The samples of one event that passed a filter, summed in memory. Sources fill a profile and
 * reports read it. Its tables refer to each other by index. One thread at a time. */
#pragma once
#include "collector/query/filter.h"
#include "collector/query/names.h"

struct cost {
    uint64_t count, weight;
};

/* Sums stop at the largest integer that SQLite holds, as the views' do. */
static inline void cost_add(struct cost *sum, struct cost cost)
{
    sum->count = MIN(sum->count + cost.count, (uint64_t)INT64_MAX);
    sum->weight = MIN(sum->weight + cost.weight, (uint64_t)INT64_MAX);
}

/* Orders the dearest first. */
static inline int cost_compare(struct cost a, struct cost b)
{
    return a.weight != b.weight ? COMPARE(b.weight, a.weight) : COMPARE(b.count, a.count);
}

struct profile_request {
    const struct filter *filter;
    const char *group_by;     /* A field's name or a label's key; NULL for one group named "". */
    bool without_stacks;      /* Asks for only one sum a group. Needs group_by. */
    bool modules_by_build_id; /* Names each module by its build-id, or "" if it has none. */
};

struct profile {
    char *event;
    char *why_empty;   /* For people; set exactly when there are no samples. */
    struct cost total; /* Before focus and ignore, so that percentages are shares of the whole. */
    double seconds;    /* In which an agent watched one of the selected hosts. */

    struct names names, modules, groups;
    ARRAY(struct profile_function {
        uint32_t name, module;
        bool is_unnamed; /* It reads module+0xOFFSET. */
    })
    functions;
    struct map function_numbers;
    ARRAY(uint32_t) frames; /* Functions: each stack's run of them, leaf first. */
    ARRAY(struct profile_stack {
        size_t first_frame;
        uint32_t depth; /* At least 1. */
    })
    stacks; /* Several may read the same. */
    ARRAY(struct profile_sample {
        uint32_t stack, group; /* The stack means nothing in a profile without stacks. */
        struct cost cost;
    })
    samples;
};

void profile_deinit(struct profile *profile);
uint32_t profile_intern_function(struct profile *profile, const char *name, const char *module);

/* Whether weights are nanoseconds, and so can be shown as cores. */
bool profile_is_clock(const struct profile *profile);
double profile_cores(const struct profile *profile, struct cost cost);
double profile_percent(const struct profile *profile, struct cost cost);

/* Merges the samples of a group whose stacks have the same keys, frame by frame. keys has one for
 * each function. */
void profile_merge_stacks(struct profile *profile, const uint32_t *keys);

static inline const uint32_t *profile_frames(const struct profile *profile, uint32_t stack)
{
    return profile->frames.items + profile->stacks.items[stack].first_frame;
}

static inline const char *profile_function_name(const struct profile *profile, uint32_t function)
{
    return names_text(&profile->names, profile->functions.items[function].name);
}
