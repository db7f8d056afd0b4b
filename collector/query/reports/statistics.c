#include "collector/query/reports/statistics.h"

#include <math.h>

/* Turns the median absolute deviation of a normal distribution into its standard deviation. */
#define DEVIATIONS_A_MEDIAN 1.4826

static double noise_of(struct ratio ratio)
{
    return (cost_sample_weight(ratio.cost) ?: ratio.sample_weight) / ratio.denominator;
}

double statistics_score(struct ratio a, struct ratio b, bool are_shares)
{
    if (a.denominator <= 0 || b.denominator <= 0)
        return 0;
    double pooled =
        ((double)a.cost.weight + (double)b.cost.weight) / (a.denominator + b.denominator);
    double variance = pooled * (are_shares ? 1 - pooled : 1) * (noise_of(a) + noise_of(b));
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
    return DEVIATIONS_A_MEDIAN * statistics_median(values, count);
}
