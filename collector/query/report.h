/* Turns a profile into a ranked table. Each report fills an empty table, and keeps at most limit
 * rows; a limit of 0 keeps all. */
#pragma once
#include "collector/query/profile.h"
#include "collector/query/table.h"

enum report_order {
    REPORT_BY_SELF,  /* The cost of the stacks that end there. */
    REPORT_BY_TOTAL, /* The cost of those that pass through, each counted once. */
};

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      struct table *table);
void report_modules(const struct profile *profile, enum report_order order, size_t limit,
                    struct table *table);
void report_groups(const struct profile *profile, const char *column_name, size_t limit,
                   struct table *table);
/* Merges and reorders the profile's samples. */
void report_stacks(struct profile *profile, size_t limit, struct table *table);
