/* The known binaries, and how much of a profile each leaves unnamed. */
#pragma once
#include "collector/query/reports/ranking.h"

/* The columns of the table that a source fills. */
enum binary_column {
    BINARY_NAME,
    BINARY_STATE,
    BINARY_BUILD_ID,
    BINARY_ORIGIN,
    BINARY_LAST_ERROR,
    BINARY_PATH,
    BINARY_BYTES,
    BINARY_COLUMN_COUNT,
};

struct binaries_report {
    const struct table *binaries;
    const struct profile *profile; /* Requested with modules_by_build_id. */
    bool only_lacking;             /* Those in the profile whose files fall short. */
    enum report_order order;
    size_t limit; /* 0 for all. */
};

/* Fills an empty table, ranked by unnamed weight. */
void binaries_report(const struct binaries_report *report, struct table *table);
