/* Sealed batches, from the pipeline until a collector answers for them, within a byte budget.
 * Any thread may add; one thread sends. */
#pragma once
#include "agent/pipeline/batch.h"

struct spool;

struct spool *spool_create(size_t max_bytes);
void spool_destroy(struct spool *spool); /* Accepts NULL. */
DEFINE_OWNED(spool)

/* Takes the batch over. To make room, the oldest batches that were never sent become losses. The
 * newest always stays, since it may be the one that reports them. */
void spool_add(struct spool *spool, struct batch *batch);
/* The same, but waits for room and drops nothing. After spool_stop_waiting it discards the batch.
 */
void spool_add_when_room(struct spool *spool, struct batch *batch);
void spool_stop_waiting(struct spool *spool);

/* The oldest batch that is still to be sent on this connection, or NULL. From now on it may go only
 * to this store. It stays valid until it is answered or abandoned. */
const struct batch *spool_next(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                               struct batch_id *id);
/* Forgets a sent batch. False if there is none with that id. */
bool spool_answer(struct spool *spool, const struct batch_id *id, bool was_refused);
/* The connection has gone: unanswered batches are to be sent again. */
void spool_rewind(struct spool *spool);
/* Gives up on batches that were last sent before that time, to another store than this. */
void spool_abandon(struct spool *spool, const struct wire_uuid *store, int64_t sent_before_ms);

/* Moves out the losses that no batch reports yet; false if there are none. */
bool spool_take_losses(struct spool *spool, struct losses *losses);

struct spool_status {
    size_t batches, in_flight;
    uint64_t samples;
    uint64_t dropped_samples; /* Ever. */
};

struct spool_status spool_status(struct spool *spool);
