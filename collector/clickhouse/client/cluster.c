#include "collector/clickhouse/client/cluster.h"

static void read_shape(void *context, struct cursor *row)
{
    struct cluster_shape *shape = context;
    shape->shards = cursor_u64(row);
    shape->nodes = cursor_u64(row);
}

/* Returns false if the server is too old to show internal_replication. */
static bool refuse_internal_replication(struct clickhouse *client, const char *cluster_literal)
{
    bool is_internal = clickhouse_number(client,
                                         "SELECT count() FROM system.clusters WHERE cluster = %s "
                                         "AND replica_num > 1 AND internal_replication",
                                         cluster_literal);
    if (client->failed && client->code == CLICKHOUSE_UNKNOWN_IDENTIFIER) {
        client->failed = false;
        return false;
    }
    if (is_internal)
        clickhouse_fail(client, 0,
                        "the cluster %s has replicas with internal_replication, but farstack's "
                        "tables are not replicated, so reports would miss samples; see Clusters "
                        "in docs/clickhouse.md",
                        cluster_literal);
    return true;
}

struct cluster_shape cluster_check(struct clickhouse *client, const char *cluster)
{
    if (!cluster)
        return (struct cluster_shape){.shards = 1, .nodes = 1};
    if (client->locked_cluster_setting)
        clickhouse_fail(client, 0,
                        "in a cluster farstack has to change %s, so allow that in the user's "
                        "settings profile",
                        client->locked_cluster_setting);
    AUTO_FREE char *literal = sql_copy_literal(cluster);
    AUTO_FREE char *sql = string_format(
        "SELECT uniqExact(shard_num), count() FROM system.clusters WHERE cluster = %s", literal);
    struct cluster_shape shape = {0};
    clickhouse_run(client, &(struct clickhouse_request){sql, .needs_no_database = true,
                                                        .read_row = read_shape, .context = &shape});
    if (!client->failed && shape.nodes > shape.shards)
        shape.has_visible_replicas = refuse_internal_replication(client, literal);
    return shape;
}

void cluster_refuse_new_replica(struct clickhouse *client, const char *cluster)
{
    /* clusterAllReplicas makes each node a shard, so _shard_num is the node's place in the list. */
    AUTO_FREE char *literal = sql_copy_literal(cluster);
    AUTO_FREE char *sql = string_format(
        "WITH (SELECT arraySort(groupArray((shard_num, replica_num, host_name, port))) "
        "FROM system.clusters WHERE cluster = %s) AS nodes, "
        "(SELECT (groupArray(_shard_num), groupArrayIf(_shard_num, total_rows > 0)) "
        "FROM clusterAllReplicas(%s, system.tables) "
        "WHERE database = '%s' AND name = '_samples_local') AS found, "
        "found.1 AS with_table, arrayMap(place -> nodes[place].1, found.2) AS shards_with_samples, "
        "arrayJoin(arrayFilter((each, place) -> NOT has(with_table, place) "
        "AND has(shards_with_samples, each.1), nodes, arrayEnumerate(nodes))) AS node "
        "SELECT concat(node.3, ':', toString(node.4))",
        literal, literal, client->database);
    SCOPED(names) replicas = {0};
    clickhouse_select_names(client, sql, &replicas);
    if (replicas.list.count > 0)
        clickhouse_fail(client, 0,
                        "the replica %s lacks the samples that its shard has, so reports would "
                        "miss them; see Clusters in docs/clickhouse.md",
                        names_text(&replicas, 0));
}
