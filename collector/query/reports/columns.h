/* The columns and cells that several reports have. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/table/table.h"

/* A cost is percent, cores, count and weight, each prefixed with the kind unless that is "". */
void columns_add_cost(struct table *table, const struct profile *profile, const char *kind);
void cells_add_cost(struct table *table, const struct profile *profile, struct cost cost);

/* Null unless the profile is of a clock and the seconds are more than 0. */
void cells_add_cores(struct table *table, const struct profile *profile, double weight,
                     double seconds);
void cells_add_percent(struct table *table, uint64_t part, uint64_t whole); /* Null of nothing. */
void cells_add_name(struct table *table, const char *name);                 /* Null if empty. */
