/* Records how much of the store has been forwarded to ClickHouse, in _forwarding and _outbox. Call
 * these functions inside a transaction.
 *
 * The rows of _blocks and _outbox share one sequence of ids and are forwarded in that order, so one
 * id marks how many are sent. block_table.h says when a row goes to _outbox. */
#pragma once
#include "collector/store/forwarding.h"
#include "collector/store/sqlite/db.h"

void forwarding_apply(struct db *db, const struct forwarding_update *update);
/* Returns whether a collector has ever run on this store with --clickhouse. */
bool forwarding_has_begun(struct db *db);
char *forwarding_copy_error(struct db *db); /* Returns why the last attempt failed. */
