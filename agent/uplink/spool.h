/* The spool is the queue of batches that no collector has acknowledged yet. It has a byte budget,
 * and lives in memory or in a directory that survives restarts. Any thread may add batches, and one
 * thread sends them. A "store" is a collector's database, identified by a UUID. */
#pragma once
#include "agent/encode/batch.h"

/* The most memory that batches may use while the spool's disk is failing. */
#define SPOOL_MEMORY_BYTES (16 * MIB)

struct spool;

struct spool *spool_create(size_t max_bytes);
void spool_destroy(struct spool *spool); /* Accepts NULL. */
DEFINE_OWNED(spool)

/* Makes the spool keep its batches in a directory, and loads the batches that earlier runs left
 * there. Call it before adding any batch. Borrows binaries. */
bool spool_use_directory(struct spool *spool, const char *path, struct binaries *binaries,
                         struct error *err);

/* Takes ownership of a batch. In a spool with a directory, the batch normally stays in memory until
 * spool_flush, so that the caller does not wait for the disk. */
void spool_add(struct spool *spool, struct batch *batch);
/* Queues the batches that spool_add has received, and writes them to disk. If the spool is full,
 * the oldest batches are dropped and counted as lost. The newest batch is always kept. */
void spool_flush(struct spool *spool);
/* Tries once more to write the batches that are only in memory. If the disk still rejects them, it
 * writes only how many samples were lost, in disk space that was reserved for this. */
void spool_save_before_exit(struct spool *spool);

/* Takes ownership of an imported batch, and blocks until there is room, because a recording can be
 * read at any pace. After spool_stop_waiting, it discards the batch. */
void spool_add_when_room(struct spool *spool, struct batch *batch);
void spool_stop_waiting(struct spool *spool);

/* Sets the time at which this host booted by the collector's clock, in Unix milliseconds. */
void spool_set_collector_boot(struct spool *spool, int64_t boot_ms);
/* Copies the oldest batch that may be sent to this store (a collector's database) into id and body,
 * and marks it as in flight. The batch is then pinned: it can go to no other store. skew_ms is how
 * far the batch's times are ahead of the collector's. Returns false if there is no such batch. */
bool spool_next(struct spool *spool, const struct wire_uuid *store, struct batch_id *id,
                int64_t *skew_ms, struct buffer *body);
/* Handles a collector's acknowledgement. Returns false if no batch with this id is in flight. */
bool spool_acknowledge(struct spool *spool, const struct batch_id *id, enum wire_ack_status status);
/* Returns a number that identifies the oldest batch in flight, or 0 if there is none. */
uint64_t spool_oldest_in_flight(struct spool *spool);
/* Marks all the batches in flight as unsent, so that spool_next returns them again. */
void spool_rewind(struct spool *spool);
/* Returns whether any batch was sent to this collector's database and is still unacknowledged. */
bool spool_awaits_store(struct spool *spool, const struct wire_uuid *store);
/* Returns how many batches are stranded: they were sent to another collector's database, which has
 * not acknowledged them. Once calls have found a live batch stranded for timeout_ms, it is replaced
 * by a count of its lost samples (a tombstone), which may go to any database. */
size_t spool_expire_stranded(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                             int64_t timeout_ms);

struct spool_status {
    size_t batches, in_flight;
    uint64_t samples;
    /* The batches that are only in memory, and would be lost if the agent exited. */
    size_t unsaved_batches;
    uint64_t unsaved_samples;
    uint64_t dropped_samples;  /* All the samples of this run that have been dropped. */
    size_t refused_tombstones; /* Refused reports of dropped samples, which no database counts. */
};

struct spool_status spool_status(struct spool *spool);
bool spool_is_half_full(struct spool *spool);
