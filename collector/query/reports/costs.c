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

double ratio_thinning_variance(struct ratio ratio, double expected)
{
    double lacking = fmax(expected * ratio.denominator - (double)ratio.cost.weight, 0);
    return (ratio.thinning.variance + lacking * ratio.thinning.variance_per_weight) /
           (ratio.denominator * ratio.denominator);
}

/* Returns the variance that thinning adds to the difference of two ratios, if they do not really
 * differ. Their common value is then nearer to the one that is thinned less. */
static double thinning_variance(struct ratio a, struct ratio b)
{
    double a_step = one_sample_of(a) + a.thinning.variance_per_weight / a.denominator;
    double b_step = one_sample_of(b) + b.thinning.variance_per_weight / b.denominator;
    if (a_step + b_step == 0)
        return 0;
    double common = (ratio_value(a) * b_step + ratio_value(b) * a_step) / (a_step + b_step);
    return ratio_thinning_variance(a, common) + ratio_thinning_variance(b, common);
}

/* This is a two-sample z-test. The variance is Poisson for rates and binomial for shares, and is
 * estimated from both ratios together, as if they did not differ. Thinning adds to it. */
double statistics_z_score(struct ratio a, struct ratio b, bool are_shares)
{
    if (a.denominator <= 0 || b.denominator <= 0)
        return 0;
    double pooled =
        ((double)a.cost.weight + (double)b.cost.weight) / (a.denominator + b.denominator);
    double variance =
        pooled * (are_shares ? 1 - pooled : 1) * (one_sample_of(a) + one_sample_of(b)) +
        thinning_variance(a, b);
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
    const char *headings[] = {*prefix ? prefix : "percent", event_rate_unit(profile->event),
                              is_first ? "samples" : NULL, is_clock ? NULL : "events"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE char *name = string_format("%s%s%s", prefix, *prefix ? "_" : "", names[i]);
        table_add_column(table, name, headings[i], styles[i]);
    }
}

void columns_add_error(struct table *table, const struct profile *profile, const char *prefix)
{
    if (!profile->is_thinned)
        return;
    const char *joint = *prefix ? "_" : "";
    AUTO_FREE char *percent = string_format("%s%spercent", prefix, joint);
    AUTO_FREE char *percent_error = string_format("%s_error", percent);
    AUTO_FREE char *weight_error = string_format("%s%sweight_error", prefix, joint);
    size_t index = 0;
    while (strcmp(table->columns.items[index].name, percent) != 0)
        index++;
    bool is_shown = table->columns.items[index].heading && !profile->has_exact_rows;
    table_add_column(table, percent_error, is_shown ? "+/-" : NULL, COLUMN_ERROR);
    table->columns.items[table->columns.count - 1].error_of = index;
    table_add_column(table, weight_error, NULL, COLUMN_PLAIN);
}

void cells_add_uncertainty(struct table *table, struct uncertainty uncertainty, uint64_t whole)
{
    double error = uncertainty_error(uncertainty);
    table_add_real(table, whole ? 100 * error / (double)whole : 0);
    table_add_real(table, ceil(error));
}

void cells_add_error(struct table *table, const struct profile *profile, double row_variance)
{
    if (profile->is_thinned)
        cells_add_uncertainty(table, uncertainty_of(profile, NULL, row_variance),
                              profile->total.weight);
}

void cells_add_sums(struct table *table, struct cost cost)
{
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

void cells_add_cost(struct table *table, const struct profile *profile, struct cost cost)
{
    cells_add_cost_over(table, profile, cost, profile->seconds);
}

void cells_add_cost_over(struct table *table, const struct profile *profile, struct cost cost,
                         double seconds)
{
    table_add_real(table, profile_percent(profile, cost));
    table_add_real_or_null(table, profile_is_clock(profile),
                           seconds > 0 ? (double)cost.weight / NS_PER_S / seconds : 0);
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
