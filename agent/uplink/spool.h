/* Sealed batches, from the pipeline until a collector answers for them, within a byte budget: in
 * memory, or in a directory that outlasts the agent. Any thread may add; one thread sends. */
#pragma once
#include "agent/encode/batch.h"

#define SPOOL_MEMORY_BYTES (16 * MIB) /* The most that stands in for a disk that fails. */

struct spool;

struct spool *spool_create(size_t max_bytes);
void spool_destroy(struct spool *spool); /* Accepts NULL. */
DEFINE_OWNED(spool)

/* Keeps batches in that directory, and takes up those that earlier runs left there. Call it before
 * adding any. Borrows binaries. */
bool spool_use_directory(struct spool *spool, const char *path, struct binaries *binaries,
                         struct error *err);

/* Takes the batch over. To spare the caller the disk, it joins the others only at spool_settle. */
void spool_add(struct spool *spool, struct batch *batch);
/* Writes new batches to disk. To make room, the oldest become losses; the newest always stays. */
void spool_settle(struct spool *spool);
/* Before exiting: what the disk still does not take becomes losses, for which it has a reserve. */
void spool_save_accounts(struct spool *spool);

/* For a recording, which can be read again: waits for room, and neither drops nor reports losses.
 * After spool_stop_waiting it discards the batch. */
void spool_add_when_room(struct spool *spool, struct batch *batch);
void spool_stop_waiting(struct spool *spool);

/* Gives the oldest batch that is still to be sent on this connection; false if there is none. From
 * now on it may go only to this store. Replaces the contents of body. */
bool spool_next(struct spool *spool, const struct wire_uuid *store, struct batch_id *id,
                struct buffer *body);
/* Takes a collector's answer to a batch. False if none with that id is in flight. */
bool spool_answer(struct spool *spool, const struct batch_id *id, enum wire_ack_status status);
/* A number that stands for the oldest batch in flight, or 0. */
uint64_t spool_oldest_in_flight(struct spool *spool);
/* Unanswered batches are to be sent again. */
void spool_rewind(struct spool *spool);
/* Whether a batch can go only to this store. */
bool spool_awaits_store(struct spool *spool, const struct wire_uuid *store);
/* Counts the batches that wait for another store than this. Those that calls have found waiting
 * for patience_ms become losses, which any store may have. */
size_t spool_review_stranded(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                             int64_t patience_ms);

struct spool_status {
    size_t batches, in_flight;
    uint64_t samples;
    size_t unsaved_batches; /* Those that would end with the agent. */
    uint64_t unsaved_samples;
    uint64_t dropped_samples;  /* Of this run, ever. */
    size_t refused_tombstones; /* Ever. Their losses are counted nowhere. */
};

struct spool_status spool_status(struct spool *spool);
