/* The worker threads, which carry each batch from the event loop to the disk.
 *
 * A worker passes the batch's bytes to its processor. It then sends the samples to the store's
 * writer, or parks the bytes if a binary is missing. When the writer has committed, the outcome is
 * reported on the event loop. Only the event loop's thread may call these functions. */
#pragma once
#include <event2/event.h>

#include "collector/binaries/catalog.h"
#include "collector/ingest/processor.h"

enum batch_outcome {
    BATCH_STORED,
    BATCH_DUPLICATE,
    BATCH_PARKED,
    BATCH_REFUSED, /* The batch is invalid, and its agent must drop it. */
    BATCH_FAILED,  /* The collector cannot store the batch now, so it must be tried again. */
    BATCH_OUTCOME_COUNT,
};

struct task_result {
    enum batch_outcome outcome;
    struct error err; /* Says why the batch was refused or failed. */
    struct process_output output;
};

/* A request to store one batch. */
struct task {
    struct batch_id id;
    uint64_t affinity;          /* Tasks with the same affinity run in order on one worker. */
    uint64_t connection_serial; /* The connection that sent the batch, or 0. */
    bool is_parked;             /* If true, the worker reads `raw` from the batch's parked file. */
    struct raw_batch raw;
    struct process_options options;
    /* Called on the event loop. The task and the result are freed when it returns. */
    void (*done)(void *context, const struct task *task, const struct task_result *result);
    void *context;
};

/* Everything here is borrowed. */
struct workers_settings {
    struct event_base *base;
    struct store *store;
    struct catalog *catalog;
    const char *files_dir, *parking_dir;
    size_t count;
};

struct workers *workers_create(const struct workers_settings *settings);
/* Makes every task that has not started yet end with BATCH_FAILED. */
void workers_stop(struct workers *workers);
/* The workers must not be busy. Accepts NULL. */
void workers_destroy(struct workers *workers);

/* Queues a copy of the task, and takes ownership of task->raw.body. It never blocks, so the caller
 * must limit how many tasks it has in flight. */
void workers_submit(struct workers *workers, const struct task *task);
/* Returns whether any submitted task has not been reported yet. */
bool workers_are_busy(const struct workers *workers);
