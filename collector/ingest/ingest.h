/* Receives batches and binaries from agents. Other folders need only this header and
 * boosts.h. Only the event loop's thread may call these functions. */
#pragma once
#include "collector/binaries/intake.h"
#include "collector/ingest/connection.h"

/* These pointers and strings are borrowed, and must stay valid until ingest_destroy. */
struct ingest_settings {
    struct event_base *base;
    struct store *store;
    struct catalog *catalog;
    struct intake *intake;
    const char *files_dir, *parking_dir;
    uint64_t max_parked_bytes; /* The share of --max-size for parking_dir, or 0. */
    size_t worker_count;
    int64_t binary_wait_ms;            /* The value of --binary-wait. */
    void (*on_failure)(void *context); /* Called when batches keep failing. It may be NULL. */
    void *context;
};

enum batch_outcome {
    BATCH_STORED,
    BATCH_DUPLICATE,
    BATCH_PARKED,
    BATCH_REFUSED, /* The batch is invalid, and its agent must drop it. */
    BATCH_FAILED,  /* The collector cannot store the batch now, so it must be tried again. */
    BATCH_OUTCOME_COUNT,
};

struct ingest_status {
    /* These counters run from the collector's start. Each batch from an agent counts under its
     * first outcome, so a parked batch is not counted again when it is stored. */
    uint64_t batches[BATCH_OUTCOME_COUNT];
    uint64_t batch_bytes, stored_samples, lost_samples, surplus_samples;

    struct connections_status connections;
    size_t parked_batches, wanted_binaries;
};

struct ingest *ingest_create(const struct ingest_settings *settings, struct error *err);
/* Closes the connections, and runs the event loop until the work in flight has ended. Agents keep
 * the batches that were not acknowledged, and parked batches stay on disk. Accepts NULL. */
void ingest_destroy(struct ingest *ingest);

/* Takes ownership of a listening socket. If the guard is NULL, every client is accepted. */
void ingest_listen(struct ingest *ingest, int fd, const struct guard *guard);
/* Disconnects agents whose token or certificate is no longer valid. Call it after guard_reload. */
void ingest_reauthorize_agents(struct ingest *ingest);

struct ingest_status ingest_status(const struct ingest *ingest);
struct boosts *ingest_boosts(const struct ingest *ingest);

/* Makes the event loop's next turn check which batches can stop waiting for their binaries. */
void ingest_release_parked_soon(struct ingest *ingest);

/* Returns whether no agent is connected and every batch is stored. A collector that wants to exit
 * calls this repeatedly. Once no agent is connected, it gives up on the uploads that agents owe. */
bool ingest_finish(struct ingest *ingest);
