/* Lists the known binaries, and how much of a profile has no function names because of each. */
#pragma once
#include "collector/profile/source.h"
#include "collector/query/reports/ranking.h"

struct binaries_settings {
    bool only_missing; /* List only the sampled binaries for which some debuginfo is missing. */
    enum report_order order;
    size_t limit;
};

/* Ranks the binaries by the weight of their unnamed frames. The profile must have been loaded with
 * modules_by_build_id. `binaries` is the source's table, with the columns of enum binary_column. */
void report_binaries(const struct profile *profile, const struct table *binaries,
                     struct binaries_settings settings, struct table *table);
