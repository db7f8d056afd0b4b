/* The rows in ClickHouse do not say when they arrived, so a snapshot is all that lies before the
 * buckets that agents are still filling. Samples never arrive or expire without their rows of
 * _coverage, so the snapshot is intact as long as there are as many of those as there were.
 *
 * That misses new names, and an insert whose tables have not all arrived. The digests of
 * collector/profile/snapshot.h show both. */
#include "collector/clickhouse/read/snapshot.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"

static void read_number(void *context, struct cursor *row)
{
    *(int64_t *)context = (int64_t)cursor_u64(row);
}

static int64_t count_coverage(struct clickhouse *client, int64_t until)
{
    int64_t count = 0;
    clickhouse_select(client, read_number, &count,
                      "SELECT count() FROM _coverage WHERE time < %" PRId64 " AND " IS_NOT_VOIDED,
                      until);
    return count;
}

/* Returns the earliest time that a running agent has not sent yet, rounded down to its bucket, or
 * 0. A host that has sent only one batch is not waited for, so that its samples show at once. */
static int64_t find_open_bucket(struct clickhouse *client, bool has_schema_2, int64_t now)
{
    int64_t open_time = 0, oldest = now - SNAPSHOT_MAX_LAG_S;
    clickhouse_select(
        client, read_number, &open_time,
        "SELECT min(unsent) FROM ("
        "SELECT max(time + duration * (end_ms >= duration * 1000)) AS unsent FROM _coverage "
        "WHERE time >= %" PRId64 " AND " IS_NOT_VOIDED " AND host GLOBAL IN "
        "(SELECT host FROM _merged_hosts WHERE NOT is_imported AND %s >= %" PRId64 ") "
        "GROUP BY host HAVING count() > 1)",
        oldest, has_schema_2 ? "latest.11" : "latest.7", oldest);
    return open_time;
}

void clickhouse_take_snapshot(struct clickhouse *client, bool has_schema_2,
                              struct snapshot *snapshot)
{
    snapshot->until = find_open_bucket(client, has_schema_2, snapshot->time);
    if (snapshot->until > 0)
        snapshot->samples_check = count_coverage(client, snapshot->until);
    if (snapshot->samples_check > 0)
        return;
    /* No bucket is open, or all are. The snapshot then has all that is stored. */
    clickhouse_select(client, read_number, &snapshot->until, "SELECT max(time) + 1 FROM _coverage");
    snapshot->until = MAX(snapshot->until, snapshot->time);
    snapshot->samples_check = count_coverage(client, snapshot->until);
}

bool clickhouse_has_snapshot(struct clickhouse *client, const struct snapshot *snapshot)
{
    return count_coverage(client, snapshot->until) == snapshot->samples_check;
}
