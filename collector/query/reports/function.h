/* Reports on one function, from a profile that was requested for it. Each fills an empty table. */
#pragma once
#include "collector/query/reports/ranking.h"

enum neighbours {
    NEIGHBOURS_CALLERS,
    NEIGHBOURS_CALLEES,
};

/* The rows add up to the function's total: under recursion a stack counts for its outermost call's
 * caller, and for its innermost call's callee. */
void report_neighbours(const struct profile *profile, const char *function, enum neighbours side,
                       size_t limit, struct table *table);

/* Needs PROFILE_LINES. Without a function it ranks the lines of all. */
void report_lines(const struct profile *profile, const char *function, enum report_order order,
                  size_t limit, struct table *table);
