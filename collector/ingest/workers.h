/* The threads that take a batch from its compressed body to the store, or to the parking
 * directory while a binary that it needs is on its way. */
#pragma once
#include "collector/binaries/catalog.h"
#include "collector/unwind/decoded_batch.h"
#include "shared/base/thread.h"

enum batch_outcome {
    BATCH_STORED,
    BATCH_DUPLICATE,
    BATCH_PARKED,
    BATCH_REFUSED, /* Malformed; err says how. */
    BATCH_FAILED,  /* It may work later; err says why not now. */
    BATCH_OUTCOME_COUNT,
};

struct wanted_binary {
    struct binary_id id;
    enum code_kind kind;
    const char *name;
    bool offered; /* This batch's agent can upload it. */
    bool blocks;  /* The batch is not unwound without it. */
};

struct task {
    struct batch_id id;
    uint64_t affinity; /* Tasks that share it run in order on one worker. */
    uint64_t connection_serial;
    bool is_parked; /* The body and the two times are in the parking directory. */
    bool may_wait;
    bool offers_binaries; /* Its agent has not been asked for them yet. */
    char *certified_host; /* If set, the only host that the batch may name. */
    struct buffer body;
    int64_t skew_ms, arrival_time;

    /* Called on some other thread. The task is then the caller's again. */
    void (*done)(struct task *task);
    void *context;
    enum batch_outcome outcome;
    struct error err;
    struct batch batch;
    ARRAY(struct wanted_binary) wanted; /* What was pending. */

    struct workers *workers;
    struct work_item item;
    struct store_job job;
    size_t unwound_bytes;
};

void task_destroy(struct task *task);

struct workers_settings {
    struct store *store;
    struct catalog *catalog;
    const char *files_dir, *parking_dir;
    size_t count;
};

struct workers *workers_create(const struct workers_settings *settings);
/* Makes tasks that have not started fail. */
void workers_stop(struct workers *workers);
/* Once every task is done. Accepts NULL. */
void workers_destroy(struct workers *workers);

void workers_submit(struct workers *workers, struct task *task);
