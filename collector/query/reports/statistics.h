/* Tells a real difference from the noise of sampling. */
#pragma once
#include "collector/profile/profile.h"

/* A cost, and what it is divided by: seconds for a rate, or the whole weight for a share. */
struct ratio {
    struct cost cost;
    double denominator;
    double sample_weight; /* Of a typical sample, for when the cost has none. */
};

static inline double ratio_value(struct ratio ratio)
{
    return ratio.denominator > 0 ? (double)ratio.cost.weight / ratio.denominator : 0;
}

static inline double cost_sample_weight(struct cost cost)
{
    return cost.count ? (double)cost.weight / (double)cost.count : 0;
}

/* By how many standard errors b is above a, if samples arrive independently. */
double statistics_score(struct ratio a, struct ratio b, bool are_shares);

/* These reorder the values, and give 0 for none. */
double statistics_median(double *values, size_t count);
/* A standard deviation that a few wild values do not move. It overwrites the values. */
double statistics_spread(double *values, size_t count, double median);
