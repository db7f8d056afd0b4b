/* Creates, migrates and expires the tables, on one server or on every node of a cluster. Several
 * collectors may do so at once. Failures stick to the client. */
#pragma once
#include "collector/clickhouse/client/client.h"

/* The units of the columns `day` and `hour`. */
enum {
    CLICKHOUSE_DAY_S = 86400,
    CLICKHOUSE_HOUR_S = 3600,
};

/* Fails if a later release has changed the tables in a way that this one cannot work with. */
void tables_check_schema(struct clickhouse *client);
/* cluster may be NULL. Fails unless every shard answers. */
void tables_migrate(struct clickhouse *client, const char *cluster);
/* Drops the days that ended at the cutoff or before. Returns whether there were any. */
bool tables_expire(struct clickhouse *client, const char *cluster, int64_t cutoff);
