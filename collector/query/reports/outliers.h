/* Which hosts, or other groups, differ from their peers: in their load, or in what they spend it
 * on. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

/* Fills an empty table from a grouped profile of leaves. A limit of 0 keeps all rows. */
void report_outliers(const struct profile *profile, const char *column_name, size_t limit,
                     struct table *table);
