/* Checks that a cluster's layout lets reports see every sample. A query reads one replica of each
 * shard, and our tables do not replicate themselves. Replicas are therefore equal only if the
 * Distributed tables have written every row to each of them. The client records failures. */
#pragma once
#include "collector/clickhouse/client/client.h"

struct cluster_shape {
    uint64_t shards, nodes; /* Both are 0 if there is no such cluster. */
    /* A shard has several replicas, and the server is new enough to tell about each of them. */
    bool has_visible_replicas;
};

/* Fails if an insert would reach only one of a shard's replicas, or if the user may not change a
 * setting that a cluster needs. `cluster` is NULL for a single server. */
struct cluster_shape cluster_check(struct clickhouse *client, const char *cluster);

/* Fails if a replica has no tables although its shard has samples, because creating them would let
 * reports read the empty replica. Also fails unless every replica responds. Call it only if
 * has_visible_replicas is set. */
void cluster_refuse_new_replica(struct clickhouse *client, const char *cluster);
