/* Turns a profile into a ranked table. Each report fills an empty table, and keeps at most limit
 * rows; a limit of 0 keeps all. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

enum report_order {
    REPORT_BY_SELF,  /* The cost of the stacks that end there. */
    REPORT_BY_TOTAL, /* The cost of those that pass through, each counted once. */
};

/* One row in the making. */
struct ranked {
    const char *name, *place; /* The place is a module or a file. */
    uint32_t line;
    struct cost self, total;
    uint32_t counted_until; /* For ranked_sum. */
};

/* Adds every sample to the items of its sites, once each despite recursion. site_items has an index
 * for each site. */
void ranked_sum(const struct profile *profile, const uint32_t *site_items, struct ranked *items);
/* Drops the items without samples, sorts the rest and returns their number. */
size_t ranked_sort(struct ranked *items, size_t count, enum report_order order);

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      struct table *table);
void report_modules(const struct profile *profile, enum report_order order, size_t limit,
                    struct table *table);
void report_groups(const struct profile *profile, const char *column_name, size_t limit,
                   struct table *table);
/* Merges and reorders the profile's samples. */
void report_stacks(struct profile *profile, size_t limit, struct table *table);
