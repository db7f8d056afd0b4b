/* Takes and checks snapshots of ClickHouse. A failure is recorded in the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/snapshot.h"

/* Completes a snapshot whose time is set. */
void clickhouse_take_snapshot(struct clickhouse *client, bool has_schema_2,
                              struct snapshot *snapshot);
/* Returns whether the buckets before the snapshot's end are still as it saw them. */
bool clickhouse_has_snapshot(struct clickhouse *client, const struct snapshot *snapshot);
