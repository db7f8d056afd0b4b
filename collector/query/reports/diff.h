/* What grew and shrank between two profiles of one event. */
#pragma once
#include "collector/query/reports/ranking.h"

struct diff_report {
    const struct profile *base, *to;
    enum report_order cost;
    bool ranks_by_share; /* Instead of by weight a second. */
    size_t limit;        /* 0 for all. */
};

/* Fills an empty table. Functions are matched by name, since a module's name may hold a version. */
void diff_report(const struct diff_report *report, struct table *table);
