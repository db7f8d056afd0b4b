/* What the reports do with costs: test whether two of them differ by more than sampling noise, and
 * show them as the columns of a table. */
#pragma once
#include "collector/profile/uncertainty.h"
#include "collector/table/table.h"

/* A cost divided by seconds, which gives a rate, or by the total weight, which gives a share. */
struct ratio {
    struct cost cost;
    double denominator;
    double sample_weight; /* The weight of a typical sample, for when the cost has no samples. */
    struct uncertainty thinning; /* How far thinning may have moved the cost's weight. */
};

static inline double ratio_value(struct ratio ratio)
{
    return ratio.denominator > 0 ? (double)ratio.cost.weight / ratio.denominator : 0;
}

/* Returns the mean weight of the cost's samples, or 0 if it has none. */
static inline double cost_sample_weight(struct cost cost)
{
    return cost.count ? (double)cost.weight / (double)cost.count : 0;
}

/* Returns the variance that thinning adds to the ratio's value, if its true value is `expected`. */
double ratio_thinning_variance(struct ratio ratio, double expected);

/* Returns by how many standard errors b exceeds a, assuming that samples are independent. */
double statistics_z_score(struct ratio a, struct ratio b, bool are_shares);
/* Sorts the values and returns their median, or 0 if there are none. */
double statistics_median(double *values, size_t count);
/* Estimates the standard deviation from the median absolute deviation, which a few extreme values
 * do not change. This overwrites the values. */
double statistics_spread(double *values, size_t count, double median);

/* A cost takes four columns: percent, cores, count and weight. With the prefix "self" they are
 * named self_percent and so on. The prefix may be "". */
void columns_add_cost(struct table *table, const struct profile *profile, const char *prefix);
void cells_add_cost(struct table *table, const struct profile *profile, struct cost cost);
/* Does the same for a group that was sampled for its own number of seconds. */
void cells_add_cost_over(struct table *table, const struct profile *profile, struct cost cost,
                         double seconds);
/* If the profile is thinned, the error of a cost takes two columns, which come after all others.
 * With the prefix "self" they are self_percent_error and self_weight_error, and the table must have
 * the column self_percent. Otherwise these add nothing. row_variance is the sum over the
 * cost's rows. */
void columns_add_error(struct table *table, const struct profile *profile, const char *prefix);
void cells_add_error(struct table *table, const struct profile *profile, double row_variance);
/* Appends the same two cells for any uncertainty, with the percentage taken of `whole`. */
void cells_add_uncertainty(struct table *table, struct uncertainty uncertainty, uint64_t whole);
/* Appends two cells to the table's current row: the cost's sample count and its weight. */
void cells_add_sums(struct table *table, struct cost cost);
/* Appends a cell with the CPU cores in use, or null if the event is not time or `seconds` is 0. */
void cells_add_cores(struct table *table, const struct profile *profile, double weight,
                     double seconds);
/* Appends a cell with `part` as a percentage of `whole`, or null if `whole` is 0. */
void cells_add_percent(struct table *table, uint64_t part, uint64_t whole);
