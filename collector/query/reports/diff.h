/* Shows which functions grew and which shrank between two profiles of the same event. */
#pragma once
#include "collector/query/reports/ranking.h"

struct diff_settings {
    enum report_order cost; /* Whether to compare self costs or total costs. */
    bool ranks_by_share;    /* Rank by the change in share, and not in weight per second. */
    size_t limit;
};

/* Functions are matched by name alone, because a module's name may include its version. */
void report_diff(const struct profile *base, const struct profile *to,
                 struct diff_settings settings, struct table *table);
