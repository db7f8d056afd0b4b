/* Parking keeps a batch on disk while it waits for a binary, so that the collector can acknowledge
 * the batch at once and unwind it later. The store records only its id. The batch contains stack
 * copies, so it is a private file, and never a row that SQL or a backup could reach. */
#pragma once
#include <pthread.h>
#include <sys/queue.h>

#include "collector/ingest/processor.h"

/* Any thread may write and read parked files. After a read, the caller owns raw->body. */
bool parked_file_write(const char *dir, const struct batch_id *id, const struct raw_batch *raw,
                       struct error *err);
bool parked_file_read(const char *dir, const struct batch_id *id, struct raw_batch *raw,
                      struct error *err);

/* Parses the name of a parked batch's file. Returns false for any other name. */
bool parked_file_id(const char *name, struct batch_id *id);

/* The list of batches that wait on disk for binaries. It decides when each is released, which means
 * given to the workers again. Only the event loop's thread may use it, except through
 * parking_reserve. */
struct parking {
    struct catalog *catalog;
    const char *dir;
    uint64_t max_disk_bytes; /* 0 for no limit. */
    int64_t max_wait_ms;
    TAILQ_HEAD(, parked_batch) batches; /* In order of arrival. */
    struct map by_id;                   /* batch_key -> struct parked_batch */
    size_t bytes, released_count;

    pthread_mutex_t disk_lock; /* Guards the next two fields. */
    struct map file_sizes;     /* batch_key -> the room that the batch's file has reserved */
    uint64_t disk_bytes;
};

/* Loads the batches that an earlier run left parked, and deletes the files that belong to none.
 * The list needs parking_deinit even after a failure. */
bool parking_init(struct parking *parking, struct store *store, struct catalog *catalog,
                  const char *dir, uint64_t max_disk_bytes, int64_t max_wait_ms, struct error *err);
void parking_deinit(struct parking *parking);

/* Reserves room for the batch's file, until that is deleted. Returns false if there is none. */
bool parking_reserve(struct parking *parking, const struct batch_id *id,
                     const struct raw_batch *raw);
/* Records that a batch is parked until the required binaries in output->missing arrive. The batch
 * may be new, or a released one that must wait again. */
void parking_add(struct parking *parking, const struct batch_id *id, size_t body_bytes,
                 const struct process_output *output);
/* Records that a worker failed to process a parked batch, which is retried after a delay. */
void parking_retry_later(struct parking *parking, const struct batch_id *id);
/* Deletes a parked batch's entry and file, after the store has stored or dropped the batch. */
void parking_delete(struct parking *parking, const struct batch_id *id);
/* Deletes the batch's file, if there is one, unless the batch is listed as still waiting. */
void parking_delete_stray_file(struct parking *parking, const struct batch_id *id);

typedef void parking_release_fn(void *context, const struct batch_id *id, uint64_t host_hash,
                                const struct process_options *options);

/* Calls `release` for the batches that are due, oldest first, and keeps at most a few dozen in
 * flight. A batch is due when none of its required binaries is pending any more, when it has waited
 * for max_wait_ms, or when too much is parked. The caller must later report each released batch
 * with parking_add, parking_retry_later or parking_delete. */
void parking_release_due(struct parking *parking, parking_release_fn *release, void *context);
