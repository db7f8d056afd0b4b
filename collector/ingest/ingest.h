/* Serves agents: joins their connections to the workers, the parking directory and the uploads.
 * For the event loop's thread. */
#pragma once
#include <event2/event.h>

#include "collector/binaries/intake.h"
#include "collector/ingest/connection.h"
#include "collector/ingest/workers.h"

struct ingest;

/* Everything here is borrowed. */
struct ingest_settings {
    struct event_base *base;
    struct store *store;
    struct catalog *catalog;
    struct intake *intake;
    const char *files_dir, *parking_dir;
    size_t worker_count;
    int64_t binary_wait_ms;
};

struct ingest_status {
    /* Since the start. */
    uint64_t batches[BATCH_OUTCOME_COUNT]; /* By their first outcome: a parked one counts once. */
    uint64_t batch_bytes, stored_samples, lost_samples;

    struct connections_status connections;
    size_t parked_batches, wanted_binaries;
};

struct ingest *ingest_create(const struct ingest_settings *settings, struct error *err);
/* Closes the connections and runs the event loop until what was started has ended. Batches that
 * were not answered stay with their agents, and parked ones on disk. Accepts NULL. */
void ingest_destroy(struct ingest *ingest);

/* Takes over a listening socket. Without a guard, whoever connects is let in. */
void ingest_listen(struct ingest *ingest, int fd, const struct guard *guard);
/* After a guard has changed: closes the connections that it would no longer let in. */
void ingest_review_agents(struct ingest *ingest);

struct ingest_status ingest_status(const struct ingest *ingest);

/* Soon releases the parked batches whose binaries are no longer pending. */
void ingest_review_parked(struct ingest *ingest);

/* For a collector that is about to exit: once no agent is connected, stops waiting for any to come
 * back. Returns whether every batch is stored. */
bool ingest_finish(struct ingest *ingest);
