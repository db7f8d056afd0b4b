/* A set of moments, as a list of intervals of Unix milliseconds. A zeroed struct is empty. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "shared/base/memory.h"

struct interval {
    int64_t start_ms, end_ms; /* The end is exclusive. */
};

static inline int64_t interval_length(struct interval interval)
{
    return MAX(interval.end_ms - interval.start_ms, 0);
}

static inline struct interval interval_intersect(struct interval a, struct interval b)
{
    return (struct interval){MAX(a.start_ms, b.start_ms), MIN(a.end_ms, b.end_ms)};
}

struct intervals {
    ARRAY(struct interval) list;
    bool is_unsorted; /* Otherwise the intervals are in order, and no two of them touch. */
};

void intervals_deinit(struct intervals *set);
void intervals_add(struct intervals *set, struct interval interval);
/* Adds the part of another set that lies within the range. */
void intervals_add_within(struct intervals *set, struct intervals *from, struct interval range);
/* Adds the part of the range that is not in another set. */
void intervals_add_except(struct intervals *set, struct interval range, struct intervals *except);
/* Returns how many milliseconds of the range are in the set. */
int64_t intervals_within(struct intervals *set, struct interval range);
/* Returns how many milliseconds are in both sets. */
int64_t intervals_shared(struct intervals *a, struct intervals *b);
int64_t intervals_total(struct intervals *set);

static inline bool intervals_contain(struct intervals *set, int64_t time_ms)
{
    return intervals_within(set, (struct interval){time_ms, time_ms + 1}) > 0;
}
