/* Records how much of the store has been forwarded to ClickHouse, in _forwarding and _outbox. Call
 * these functions inside a transaction.
 *
 * Blocks of packed samples are forwarded in order of id, so one id marks how many are sent. That
 * does not work for _coverage and _losses, whose rows are updated in place. Once a store has begun
 * to forward, each addition to those tables is therefore also kept in _outbox until it is sent. */
#pragma once
#include "collector/store/forwarding.h"
#include "collector/store/sqlite/db.h"

void forwarding_apply(struct db *db, const struct forwarding_update *update);
/* Returns whether a collector has ever run on this store with --clickhouse. */
bool forwarding_has_begun(struct db *db);
