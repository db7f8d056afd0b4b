/* The worker threads, which carry each batch from the event loop to the disk.
 *
 * A worker passes the batch's bytes to its processor. It then sends the samples to the store's
 * writer, or parks the bytes if a binary is missing. When the writer has committed, the outcome is
 * reported on the event loop. Only the event loop's thread may call these functions. */
#pragma once
#include <stdatomic.h>

#include "collector/ingest/ingest.h"
#include "collector/ingest/parking.h"

/* A request to store one batch. It owns raw.body and options.required_host. */
struct task {
    struct batch_id id;
    uint64_t affinity;          /* Tasks with the same affinity run in order on one worker. */
    uint64_t connection_serial; /* The connection that sent the batch, or 0. */
    bool is_parked; /* If true, the batch waited on disk, and `raw` is read from there. */
    struct raw_batch raw;
    struct process_options options;

    /* The workers fill in the rest. */
    enum batch_outcome outcome;
    struct error err; /* Says why the batch was refused or failed. */
    struct process_output output;
    struct workers *pool;
    struct work_item item;
    struct store_job store_job;
};

/* Runs on the event loop. The task is freed when the function returns. */
typedef void task_done_fn(void *context, const struct task *task);

struct workers {
    const struct ingest_settings *settings;
    struct parking *parking;
    task_done_fn *done;
    void *context;
    struct worker *each;
    size_t tasks_in_flight;  /* Submitted, and not yet reported to `done`. */
    atomic_bool is_stopping; /* Once set, tasks that have not started end with BATCH_FAILED. */

    pthread_mutex_t lock; /* Guards writer_queue_bytes. */
    pthread_cond_t writer_advanced;
    size_t writer_queue_bytes; /* The memory held by batches that wait for the store's writer. */
};

void workers_init(struct workers *pool, const struct ingest_settings *settings,
                  struct parking *parking, task_done_fn *done, void *context);
void workers_deinit(struct workers *pool); /* Call it only when tasks_in_flight is 0. */

/* Moves the task into a queue. It never blocks, so the caller must limit the tasks in flight. */
void workers_submit(struct workers *pool, const struct task *task);
