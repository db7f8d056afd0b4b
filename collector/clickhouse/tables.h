/* Creates, migrates and expires the tables, on one server or on every node of a cluster. Several
 * collectors may do so at once. Failures stick to the client. */
#pragma once
#include "collector/clickhouse/client.h"

enum {
    CLICKHOUSE_DAY_S = 86400
};

/* cluster may be NULL. Fails unless every shard answers. */
void tables_migrate(struct clickhouse *client, const char *cluster);
/* Drops the days that ended at the cutoff or before. Returns whether there were any. */
bool tables_expire(struct clickhouse *client, const char *cluster, int64_t cutoff);
