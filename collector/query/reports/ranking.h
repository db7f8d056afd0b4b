/* Turns a profile into a ranked table.
 *
 * Every report_ function in this folder fills an empty table. It keeps at most `limit` rows, or all
 * rows if the limit is 0. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

enum report_order {
    REPORT_BY_SELF,  /* By the cost of the stacks whose leaf is in the function. */
    REPORT_BY_TOTAL, /* By the cost of all stacks that contain the function. */
};

/* A function, module, line or group whose costs are being added up. */
struct ranked_row {
    const char *name, *place; /* The place is a module or a source file. */
    uint32_t line;
    struct cost self, total;
    uint32_t counted_until; /* Only ranked_sum uses this. */
};

/* Adds up the self and total cost of each row. site_rows maps every site of the profile to the
 * index of its row. A stack counts once in a row's total, even if recursion puts the row in the
 * stack several times. */
void ranked_sum(const struct profile *profile, const uint32_t *site_rows, struct ranked_row *rows);
/* Removes the rows that have no samples, sorts the others, and returns how many are left. */
size_t ranked_sort(struct ranked_row *rows, size_t count, enum report_order order);

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      struct table *table);
void report_modules(const struct profile *profile, enum report_order order, size_t limit,
                    struct table *table);
void report_groups(const struct profile *profile, const char *column_name, size_t limit,
                   struct table *table);
/* This changes the profile: it merges and reorders the samples. */
void report_stacks(struct profile *profile, size_t limit, struct table *table);
