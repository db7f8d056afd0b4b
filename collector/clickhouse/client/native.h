/* Runs statements without a result on one node of a cluster, over ClickHouse's own protocol.
 *
 * A cluster without ZooKeeper or Keeper cannot run a statement ON CLUSTER, and its list of nodes
 * has only the ports of this protocol. */
#pragma once
#include "collector/clickhouse/client/client.h"

/* A failure sticks to the client, whose credentials it uses. statements ends with NULL. */
void native_run(struct clickhouse *client, const char *host, unsigned port,
                char *const *statements);
