/* Which batches have arrived, and which of them are parked. Call these inside a transaction. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "shared/wire/wire.h"

/* These return false, and write nothing, for a batch that was received before. */
bool receipts_add(struct db *db, const struct batch_id *id);
bool receipts_park(struct db *db, const struct batch_id *id);
/* False if the batch is not parked. */
bool receipts_unpark(struct db *db, const struct batch_id *id);
/* Forgets a bounded number of ranges that last grew before the cutoff. Returns whether any. */
bool receipts_expire(struct db *db, int64_t cutoff);

void receipts_each_parked(struct db *db, void (*visit)(void *, const struct batch_id *),
                          void *context);
