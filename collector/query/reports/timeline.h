/* Cost over time, and the moments at which it changed for good. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

struct timeline_report {
    const struct profile *profile; /* Grouped by time. */
    bool has_function;
    bool has_bars; /* A last column that draws the total, for people. */
    size_t limit;  /* Keeps the latest steps; 0 for all. */
};

/* Fills an empty table. */
void timeline_report(const struct timeline_report *report, struct table *table);
