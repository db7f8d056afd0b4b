/* How far the store has been forwarded to ClickHouse. Call these inside a transaction.
 *
 * Blocks are sent in order of id. Coverage and losses are added up in place, so once a store has
 * begun to forward, each addition is also kept in _outbox until it is sent. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/store.h"
#include "collector/store/write/dimensions.h"

/* For a row of _blocks. */
#define BLOCK_IS_SENT "(is_sent OR id <= (SELECT sent_block FROM _forwarding))"
/* For a row of _binaries. Spelled as in the index _binaries_to_forward, so that SQLite uses it. */
#define HAS_UNSENT_NAMES "named_location > sent_location"

void forwarding_apply(struct db *db, const struct forwarding_step *step);

bool forwarding_has_begun(struct db *db);
/* While forwarding is off, unsent samples are rolled up and their rows in _outbox are not. If that
 * has happened to the bucket of such a row, this replaces it with the one that has them now. */
void forwarding_follow_rollup(struct db *db, int64_t host_id, int64_t event_id,
                              struct bucket *bucket);
/* Whether a running collector has yet to send some of the bucket, or of an older one. */
bool forwarding_holds(struct db *db, int64_t bucket_id, int64_t ages_from);
/* Accounts for a bucket that was dropped. */
void forwarding_drop_coverage(struct db *db, const struct bucket *bucket);
void forwarding_drop_samples(struct db *db, uint64_t count);
