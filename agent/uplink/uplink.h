/* The connection to a collector: sends the spool's batches, answers requests for binaries, and
 * connects again whenever it has to. It runs on the event loop's thread. */
#pragma once
#include <event2/event.h>

#include "agent/uplink/credentials.h"
#include "agent/uplink/spool.h"

/* The uplink borrows all that this points to. */
struct uplink_setup {
    struct event_base *base;
    char *const *collectors; /* Well-formed addresses, tried as route.h says. */
    size_t collector_count;
    struct credentials *credentials;
    const char *host;
    struct spool *spool;
    struct binaries *binaries;
    void (*on_progress)(void *context); /* After each answer and each uploaded chunk. */
    void (*on_attempt)(void *context);  /* Optional: after a welcome, or when all have failed. */
    void *context;
};

struct uplink_status {
    uint64_t batch_bytes, binary_bytes;
    size_t pending_uploads;
    uint64_t stored_batches, duplicate_batches;
    bool has_tried_all;  /* Every collector failed when it was last tried. */
    const char *problem; /* Why it is not connected; empty if it is. */
};

struct uplink;

struct uplink *uplink_create(const struct uplink_setup *setup);
void uplink_destroy(struct uplink *uplink); /* Accepts NULL. */

/* Says that the spool has a new batch. Safe from any thread. */
void uplink_wake(struct uplink *uplink);
/* From now on somebody is waiting for the spool to empty, so retries come quickly. */
void uplink_hurry(struct uplink *uplink);

struct uplink_status uplink_status(const struct uplink *uplink);
