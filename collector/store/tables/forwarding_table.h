/* Records how much of the store has been forwarded to ClickHouse, in _forwarding and _outbox. Call
 * these functions inside a transaction.
 *
 * Blocks are forwarded in order of id, so one id marks the position. That does not work for
 * _coverage and _losses, whose rows are updated in place. Once a store has begun to forward, each
 * addition to those tables is therefore also appended to _outbox, where it stays until it is
 * sent. */
#pragma once
#include "collector/store/forwarding.h"
#include "collector/store/sqlite/db.h"
#include "collector/store/tables/dimensions.h"

/* An SQL condition that is true for a row of _blocks that ClickHouse has. */
#define BLOCK_IS_SENT "(is_sent OR id <= (SELECT sent_block FROM _forwarding))"

void forwarding_apply(struct db *db, const struct forwarding_update *update);

/* Returns whether a collector has ever run on this store with --clickhouse. */
bool forwarding_has_begun(struct db *db);
/* Updates the bucket of an _outbox row if its samples have since been rolled up into a wider
 * bucket. That happens while forwarding is off, because rollups then do not wait and do not rewrite
 * _outbox. */
void forwarding_follow_rollup(struct db *db, int64_t host_id, int64_t event_id,
                              struct bucket *bucket);
/* Returns whether the bucket must be left alone because forwarding is on and has yet to send one of
 * its blocks, or the coverage of a bucket that is at least as old. */
bool forwarding_holds(struct db *db, int64_t bucket_id, int64_t ages_from);
/* Deletes the _outbox rows of a bucket that has been deleted. */
void forwarding_drop_coverage(struct db *db, const struct bucket *bucket);
/* Adds to the count of samples that were deleted before they were forwarded. */
void forwarding_drop_samples(struct db *db, uint64_t count);
