/* Shows a cost over time, and marks the steps at which it moved to a new level. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

struct timeline_settings {
    bool has_function; /* The profile was loaded for one function. */
    bool has_bars;     /* Add a last column that draws each step's total as a bar. */
    size_t limit;      /* Keep only this many of the latest steps, or all if it is 0. */
};

/* The profile must be grouped by time. */
void report_timeline(const struct profile *profile, struct timeline_settings settings,
                     struct table *table);
