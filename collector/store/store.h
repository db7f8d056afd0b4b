/* The collector's database. Opening it locks the data directory and runs the migrations.
 *
 * One thread writes, in transactions that hold many jobs. Every function is safe from any thread.
 */
#pragma once
#include "collector/model/binary.h"
#include "collector/model/sample.h"
#include "collector/store/policy.h"

struct store;

struct store_settings {
    const char *data_dir; /* Created if absent. */
    int64_t resolution_s;
    /* Called on the writer's thread after a commit that left locations to name. */
    void (*on_unnamed)(void *context);
    void *context;
};

/* Fails with ERROR_BUSY if another collector has the directory. */
struct store *store_create(const struct store_settings *settings, struct error *err);
void store_destroy(struct store *store); /* Finishes queued jobs first. Accepts NULL. */
struct wire_uuid store_uuid(const struct store *store);

struct store_upkeep {
    struct policy policy;
    /* Asks, on the writer's thread, to forget a binary that no stored sample uses, unless it has
     * been wanted since that monotonic time. Adds the size of the files that it deleted. */
    bool (*release)(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes);
    void *context;
};

/* Until this is called, at most once, nothing is rolled up or dropped. */
void store_start_upkeep(struct store *store, const struct store_upkeep *upkeep);

/* A change to the state of forwarding. */
struct forwarding_step {
    enum forwarding_step_kind {
        FORWARDING_OFF,
        FORWARDING_ON,
        FORWARDING_RESET,   /* Everything is to be sent again. */
        FORWARDING_ATTEMPT, /* Rows are about to leave. */
        FORWARDING_DONE,    /* They have arrived. */
        FORWARDING_FAILED,
    } kind;
    uint64_t attempt;
    const char *error;
    int64_t last_block, last_outbox;
    ARRAY(struct forwarded_names { int64_t binary_row, generation, last_location; }) names;
};

enum store_job_kind {
    STORE_JOB_SAMPLES, /* Stores batch under id, unless id was received before. */
    STORE_JOB_PARK,    /* Records id as received and parked, unless it was received before. */
    STORE_JOB_UNPARK,  /* Stores batch, if any, and forgets id; a duplicate unless it is parked. */
    STORE_JOB_BINARY,  /* Saves binary. If its files changed, its locations are named again. */
    STORE_JOB_NAMES,   /* Saves each naming, unless its binary's generation has moved on. */
    STORE_JOB_NEED,    /* Saves need. */
    STORE_JOB_FORWARDING, /* Applies forwarding. */
};

enum store_outcome {
    STORE_DONE, /* On disk. */
    STORE_DUPLICATE,
    STORE_FAILED, /* Nothing was written, and the cause is logged. It may work later. */
};

/* The caller embeds this, and keeps it and what it points to alive until done is called. */
struct store_job {
    enum store_job_kind kind;
    struct batch_id id;
    const struct sample_batch *batch;
    const struct binary_record *binary;
    bool renames; /* The binary's locations are named again even if its files are the same. */
    const struct naming *naming;
    size_t further_namings; /* How many follow it in an array. */
    const struct binary_need *need;
    const struct forwarding_step *forwarding;
    /* Called on the writer's thread, in order of submission, after the transaction has ended. */
    void (*done)(struct store_job *job, enum store_outcome outcome);
    struct store_job *next;
};

/* Never blocks: callers bound what they have in flight. */
void store_submit(struct store *store, struct store_job *job);
/* Submits the job, ignoring its done, has it committed without delay, and waits. Callbacks on the
 * writer's thread must not call it. */
enum store_outcome store_run(struct store *store, struct store_job *job);

/* These read what is committed, one call at a time: a visitor must not call any of them. */
bool store_each_binary(struct store *store, void (*visit)(void *, const struct binary_record *),
                       void *context, struct error *err);
bool store_each_need(struct store *store, void (*visit)(void *, const struct binary_need *),
                     void *context, struct error *err);
bool store_each_parked(struct store *store, void (*visit)(void *, const struct batch_id *),
                       void *context, struct error *err);
/* Fills naming, but for its frames, with up to limit unnamed locations of one binary that has a
 * file; binaries take turns. Leaves no locations when all are named. */
bool store_next_unnamed(struct store *store, size_t limit, struct naming *naming,
                        struct error *err);
