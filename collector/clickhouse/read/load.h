/* Loads a profile from ClickHouse. Failures are recorded in the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/profile.h"

/* What the caller has found out about the database. */
struct database_traits {
    bool has_schema_2;        /* It has the columns for thinning, and the table of spans. */
    bool has_voided_attempts; /* If it has none, queries need not read the column `attempt`. */
};

void clickhouse_load_profile(struct clickhouse *client, struct database_traits traits,
                             const struct profile_request *request, struct profile *profile);
