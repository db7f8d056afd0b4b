/* Takes and checks snapshots of the SQLite store. Call these functions inside a transaction. */
#pragma once
#include "collector/profile/filter.h"
#include "collector/profile/span_request.h"
#include "collector/store/sqlite/db.h"

/* Completes a snapshot whose time is set. */
void sqlite_take_snapshot(struct db *db, struct snapshot *snapshot);
/* Returns whether the filter's range of time is still as its snapshot saw it. */
bool sqlite_has_snapshot(struct db *db, const struct filter *filter);

/* Spans have no versions, so those of late samples must be cut by the blocks that are left out. */
struct late_times {
    struct map numbers; /* Maps the ids of a host and an event to their index in `sets` plus one. */
    ARRAY(struct intervals) sets;
};

/* Finds the late blocks within a range. There are none if the snapshot is NULL. */
struct late_times late_times_find(struct db *db, const struct snapshot *snapshot,
                                  struct interval range);
void late_times_deinit(struct late_times *late);
/* Visits the parts of a span that lie outside of the late blocks of its host and event. */
void late_times_visit_rest(struct late_times *late, int64_t host_id, int64_t event_id,
                           struct span span, void (*visit)(void *, const struct span *),
                           void *context);

/* SQL for the rows `k` of _blocks that a snapshot leaves out, given its last_block and until. */
#define SNAPSHOT_LEFT_OUT(columns)                                        \
    "SELECT " columns " FROM _blocks k WHERE id > ?1 UNION ALL"           \
    " SELECT " columns " FROM _buckets b CROSS JOIN _blocks k INDEXED BY" \
    " _blocks_by_bucket ON k.bucket_id = b.id WHERE b.time >= ?2 AND k.id <= ?1"
