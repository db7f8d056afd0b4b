/* The uplink is the agent's connection to a collector. It sends the spool's batches, uploads the
 * binaries that the collector requests, and reconnects when necessary. It runs on the event loop's
 * thread. */
#pragma once
#include <event2/event.h>

#include "agent/uplink/credentials.h"
#include "agent/uplink/spool.h"

/* The uplink borrows everything that this struct points to. */
struct uplink_setup {
    struct event_base *base;
    /* Well-formed addresses. route.h describes the order in which they are tried. */
    char *const *collectors;
    size_t collector_count;
    struct credentials *credentials;
    const char *host;
    struct spool *spool;
    struct binaries *binaries;
    /* Called after each acknowledgement, and each uploaded chunk. */
    void (*on_progress)(void *context);
    /* Called when a collector has welcomed the agent, or when all collectors have failed. May be
     * NULL. */
    void (*on_attempt)(void *context);
    void *context;
};

struct uplink_status {
    uint64_t batch_bytes, binary_bytes;
    size_t pending_uploads;
    uint64_t stored_batches, duplicate_batches;
    bool has_tried_all;  /* The last attempt failed for every collector. */
    const char *problem; /* Why the uplink is not connected, or "" if it is. */
};

struct uplink;

struct uplink *uplink_create(const struct uplink_setup *setup);
void uplink_destroy(struct uplink *uplink); /* Accepts NULL. */

/* Tells the uplink that the spool has a new batch. Safe from any thread. */
void uplink_wake(struct uplink *uplink);
/* Shortens the retry delays and timeouts. Call it when the agent is only waiting for the spool to
 * empty before it exits. */
void uplink_hurry(struct uplink *uplink);

struct uplink_status uplink_status(const struct uplink *uplink);
