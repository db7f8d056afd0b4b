/* Runs statements that return no rows on one node of a cluster, over ClickHouse's native TCP
 * protocol. native.c explains why HTTP is not enough. */
#pragma once
#include "collector/clickhouse/client/client.h"

/* Logs in with the client's credentials, and records any failure in the client. The list of
 * statements ends with NULL. */
void native_run(struct clickhouse *client, const char *host, unsigned port,
                char *const *statements);
