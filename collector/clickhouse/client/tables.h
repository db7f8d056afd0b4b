/* Creates and migrates the ClickHouse tables and drops their old partitions, on one server or on
 * every node of a cluster. Several collectors may do so at the same time. Failures are recorded in
 * the client. In each function, `cluster` is NULL for a single server. */
#pragma once
#include "collector/clickhouse/client/cluster.h"

/* The units of the columns `day` and `hour`, in seconds. */
enum {
    CLICKHOUSE_DAY_S = 86400,
    CLICKHOUSE_HOUR_S = 3600,
};

/* An SQL condition for _samples, _coverage and _losses. It excludes the rows of an insert that may
 * have failed midway, because the forwarder has sent those rows again. */
#define IS_NOT_VOIDED "attempt GLOBAL NOT IN (SELECT attempt FROM _voided)"

struct tables_layout {
    uint64_t schema;        /* The last migration that has run, or 0. */
    uint64_t needed_schema; /* The last migration that a release must know to use the tables. */
    bool has_samples;       /* The table _samples exists. */
    char *cluster;          /* The cluster that it is distributed over, or "". */
};

/* Fills a zeroed layout. Fails if a later release has changed the tables in a way that this release
 * cannot work with, or if cluster_check refuses their cluster. */
void tables_read_layout(struct clickhouse *client, struct tables_layout *layout);
void tables_layout_deinit(struct tables_layout *layout);
/* Runs the migrations that are missing on any shard. Fails unless every shard responds. */
struct cluster_shape tables_migrate(struct clickhouse *client, const char *cluster);
/* Returns the time before which a host must have been last seen to expire with this cutoff. */
int64_t tables_host_cutoff(int64_t cutoff);
/* Drops the partition of each day that ended by the cutoff, and the hosts that only those days can
 * refer to. Returns whether there were any. */
bool tables_expire(struct clickhouse *client, const char *cluster, int64_t cutoff);
