/* The known binaries, and how much of a profile each leaves unnamed. */
#pragma once
#include "collector/profile/source.h"
#include "collector/query/reports/ranking.h"

struct binaries_report {
    const struct table *binaries;
    const struct profile *profile; /* Requested with modules_by_build_id. */
    bool only_lacking;             /* Those in the profile whose files fall short. */
    enum report_order order;
    size_t limit; /* 0 for all. */
};

/* Fills an empty table, ranked by unnamed weight. */
void binaries_report(const struct binaries_report *report, struct table *table);
