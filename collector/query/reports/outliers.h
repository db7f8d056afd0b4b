/* Finds the hosts, or other groups, that differ from their peers in their load or in the functions
 * that cause it. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

/* The profile must be grouped, and have the detail PROFILE_LEAVES. column_name is the name of the
 * column that shows each group. */
void report_outliers(const struct profile *profile, const char *column_name, size_t limit,
                     struct table *table);
