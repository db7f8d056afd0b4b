/* How far thinning (collector/model/thinning.h) may have moved a weight in a profile from the
 * weight that was recorded. The noise of sampling itself is not included.
 *
 * Thinning keeps each stratum's total, so what one function gains the others lose. If a set of rows
 * has the summed variance V, and all rows have V_all, the set's weight therefore has only the
 * variance V * (1 - V / V_all), by Hájek's approximation. That is 0 for a whole host or service.
 * Applying it once to many strata, instead of to each, can only overstate the variance. */
#pragma once
#include "collector/profile/profile.h"

/* It is zeroed for a weight that is exact. */
struct uncertainty {
    double variance;
    /* A row that was dropped leaves no variance behind, so a weight that came out too low also
     * looks too certain. This is the variance to add for each unit of weight that it may lack. */
    double variance_per_weight;
};

/* Returns the uncertainty of the weight of some rows, given the sum of their variances. `group` is
 * the group that holds them all, or NULL. */
struct uncertainty uncertainty_of(const struct profile *profile, const struct profile_group *group,
                                  double row_variance);
/* Returns the half-width of the 95% confidence interval, which is what reports call the error. */
double uncertainty_error(struct uncertainty uncertainty);
/* Returns a bound on the error of any set of the kept stacks, as a percentage of the total. */
double uncertainty_largest_percent(const struct profile *profile);

/* Returns a new array with the summed variance of each call tree node's own samples, or NULL if
 * no sample has any. */
double *uncertainty_by_node(const struct profile *profile);
