#include "collector/profile/uncertainty.h"

#include <math.h>

#define Z_FOR_95_PERCENT 1.96
/* Two sums of the same variances can differ by this fraction, if they are added in another order.
 */
#define ROUNDING_TOLERANCE 1e-9

struct uncertainty uncertainty_of(const struct profile *profile, const struct profile_group *group,
                                  double row_variance)
{
    const struct variance_sums *all =
        group && profile->has_exact_groups ? &group->variance : &profile->variance;
    if (all->whole == 0)
        return (struct uncertainty){0};
    double others = profile->has_exact_total ? 1 - row_variance / all->whole : 1;
    if (others < ROUNDING_TOLERANCE)
        return (struct uncertainty){0};
    return (struct uncertainty){row_variance * others,
                                all->squares_per_weight / all->whole * others};
}

double uncertainty_error(struct uncertainty uncertainty)
{
    return Z_FOR_95_PERCENT * sqrt(uncertainty.variance);
}

double uncertainty_largest_percent(const struct profile *profile)
{
    double worst = profile->has_exact_rows ? 0 : profile->variance.kept;
    if (profile->has_exact_total)
        worst = MIN(worst, profile->variance.whole / 2);
    double error = uncertainty_error(uncertainty_of(profile, NULL, worst));
    return profile->total.weight ? 100 * error / (double)profile->total.weight : 0;
}

double *uncertainty_by_node(const struct profile *profile)
{
    if (profile->variances.count == 0)
        return NULL;
    double *variances = NEW_ARRAY(double, profile->nodes.count);
    ARRAY_EACH (entry, profile->variances)
        variances[entry->stack] += entry->variance;
    return variances;
}
