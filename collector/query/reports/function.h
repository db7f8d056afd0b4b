/* The reports about one function: its callers, its callees and its source lines. The profile must
 * have been loaded with that function in its request. */
#pragma once
#include "collector/query/reports/ranking.h"

enum neighbours {
    NEIGHBOURS_CALLERS,
    NEIGHBOURS_CALLEES,
};

/* Each stack counts for exactly one row, so the rows add up to the function's total. Under
 * recursion, that row is the caller of the outermost call, or the callee of the innermost call. */
void report_neighbours(const struct profile *profile, const char *function,
                       enum neighbours direction, size_t limit, struct table *table);

/* The profile must have the detail PROFILE_LINES. If `function` is NULL, this ranks the lines of
 * all functions. */
void report_lines(const struct profile *profile, const char *function, enum report_order order,
                  size_t limit, struct table *table);
