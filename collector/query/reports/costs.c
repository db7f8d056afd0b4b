#include "collector/query/reports/costs.h"

#include <math.h>

#include "shared/base/clock.h"

/* For a normal distribution, the standard deviation is this many median absolute deviations. */
#define MAD_TO_STANDARD_DEVIATION 1.4826

/* Returns by how much one more sample would raise the ratio's value. */
static double one_sample_of(struct ratio ratio)
{
    return (cost_sample_weight(ratio.cost) ?: ratio.sample_weight) / ratio.denominator;
}

/* This is a two-sample z-test. The variance is Poisson for rates and binomial for shares, and is
 * estimated from both ratios together, as if they did not differ. */
double statistics_z_score(struct ratio a, struct ratio b, bool are_shares)
{
    if (a.denominator <= 0 || b.denominator <= 0)
        return 0;
    double pooled =
        ((double)a.cost.weight + (double)b.cost.weight) / (a.denominator + b.denominator);
    double variance =
        pooled * (are_shares ? 1 - pooled : 1) * (one_sample_of(a) + one_sample_of(b));
    return variance > 0 ? (ratio_value(b) - ratio_value(a)) / sqrt(variance) : 0;
}

static int compare_doubles(const void *left, const void *right)
{
    return COMPARE(*(const double *)left, *(const double *)right);
}

double statistics_median(double *values, size_t count)
{
    if (count == 0)
        return 0;
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

double statistics_spread(double *values, size_t count, double median)
{
    for (size_t i = 0; i < count; i++)
        values[i] = fabs(values[i] - median);
    return MAD_TO_STANDARD_DEVIATION * statistics_median(values, count);
}

/* A text table shows the percentage, and then either cores or, for an event that is not time, the
 * weight. It shows the number of samples only for the first cost in a row. */
void columns_add_cost(struct table *table, const struct profile *profile, const char *prefix)
{
    static const char *const names[] = {"percent", "cores", "count", "weight"};
    static const enum column_style styles[] = {COLUMN_PERCENT, COLUMN_DECIMAL, COLUMN_PLAIN,
                                               COLUMN_PLAIN};
    bool is_clock = profile_is_clock(profile), is_first = table->columns.count < COUNT_OF(names);
    const char *headings[] = {*prefix ? prefix : "percent", is_clock ? "cores" : NULL,
                              is_first ? "samples" : NULL, is_clock ? NULL : "events"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE char *name = string_format("%s%s%s", prefix, *prefix ? "_" : "", names[i]);
        table_add_column(table, name, headings[i], styles[i]);
    }
}

void cells_add_sums(struct table *table, struct cost cost)
{
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

void cells_add_cost(struct table *table, const struct profile *profile, struct cost cost)
{
    table_add_real(table, profile_percent(profile, cost));
    table_add_real_or_null(table, profile_is_clock(profile), profile_cores(profile, cost));
    cells_add_sums(table, cost);
}

void cells_add_cores(struct table *table, const struct profile *profile, double weight,
                     double seconds)
{
    table_add_real_or_null(table, profile_is_clock(profile) && seconds > 0,
                           weight / NS_PER_S / seconds);
}

void cells_add_percent(struct table *table, uint64_t part, uint64_t whole)
{
    table_add_real_or_null(table, whole > 0, 100.0 * (double)part / (double)whole);
}
