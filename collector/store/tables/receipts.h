/* Records which batches have arrived, so that a batch that is sent twice is stored once, and which
 * of them are parked. Call these functions inside a transaction.
 *
 * An agent numbers the batches of one run consecutively, so _received holds ranges of sequence
 * numbers and not a row for each batch. */
#pragma once
#include "collector/store/tables/sample_writer.h"
#include "shared/wire/wire.h"

/* These two record a batch as received, and the second also as parked (waiting for a binary). They
 * return false if the batch was received before. `losses` is described at STORE_JOB_PARK. */
bool receipts_add(struct db *db, const struct batch_id *id);
bool receipts_park(struct db *db, const struct batch_id *id, const struct sample_batch *losses);
/* Stores the losses that were noted when the batch was parked. Call it before receipts_unpark. */
void receipts_count_as_lost(struct sample_writer *writer, const struct batch_id *id);
/* Removes the batch from those that wait for a binary. Returns false if it was not among them. */
bool receipts_unpark(struct db *db, const struct batch_id *id);
/* Forgets a limited number of the batch ids that arrived before the cutoff, except those of an
 * agent's run in which a batch still waits for a binary. Returns whether it deleted any. */
bool receipts_expire(struct db *db, int64_t cutoff);

void receipts_each_parked(struct db *db, void (*visit)(void *, const struct batch_id *),
                          void *context);
