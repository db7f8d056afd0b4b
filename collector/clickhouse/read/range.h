/* Turns a filter's --since and --until into SQL that reads only that part of each table. The
 * caller frees each result. A filter without them gives a condition that is always true. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/filter.h"

/* Returns the condition for _coverage. */
char *range_of_coverage(const struct filter *filter);
/* Returns the condition for _samples. first_covered and first_day are the least `time` and `day`
 * that range_of_coverage selects, or the greatest values of their types if it selects no rows. */
char *range_of_samples(const struct filter *filter, int64_t first_covered, uint32_t first_day);
/* Returns "_samples WHERE CONDITION" with that condition, for a query that reads wide columns. */
char *range_select_samples(const struct filter *filter, int64_t first_covered, uint32_t first_day);
/* Returns "TABLE WHERE CONDITION" for rows that have the columns of _series, and among which every
 * series of the range occurs. In a range with many samples, so do the other series of its days. */
char *range_find_series(struct clickhouse *client, const struct filter *filter);
