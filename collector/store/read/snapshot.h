/* Takes and checks snapshots of the SQLite store. Call these functions inside a transaction. */
#pragma once
#include "collector/profile/filter.h"
#include "collector/store/sqlite/db.h"

/* Completes a snapshot whose time is set. */
void sqlite_take_snapshot(struct db *db, struct snapshot *snapshot);
/* Returns whether the filter's range of time is still as its snapshot saw it. */
bool sqlite_has_snapshot(struct db *db, const struct filter *filter);

/* SQL for the rows `k` of _blocks that a snapshot leaves out, given its last_block and until. */
#define SNAPSHOT_LEFT_OUT(columns)                                        \
    "SELECT " columns " FROM _blocks k WHERE id > ?1 UNION ALL"           \
    " SELECT " columns " FROM _buckets b CROSS JOIN _blocks k INDEXED BY" \
    " _blocks_by_bucket ON k.bucket_id = b.id WHERE b.time >= ?2 AND k.id <= ?1"
