/* The uplink is the agent's connection to a collector. On the event loop's thread, it sends the
 * spool's batches, uploads the binaries that the collector requests, and reconnects as needed. */
#pragma once
#include <event2/event.h>

#include "agent/model/boost_queue.h"
#include "agent/uplink/credentials.h"
#include "agent/uplink/route.h"
#include "agent/uplink/spool.h"

/* The uplink borrows everything that this struct points to. */
struct uplink_setup {
    struct event_base *base;
    struct route route; /* The collectors to try. Set only well-formed names and the host. */
    struct credentials *credentials;
    struct spool *spool;
    struct binaries *binaries;
    struct boost_queue *boosts;         /* NULL unless the agent samples. */
    void (*on_progress)(void *context); /* Called after each acknowledgement and uploaded chunk. */
    /* Called when a collector has welcomed the agent, or all of them have failed. May be NULL. */
    void (*on_attempt)(void *context);
    void *context;
};

struct uplink_status {
    uint64_t batch_bytes, binary_bytes;
    size_t pending_uploads;
    uint64_t stored_batches, duplicate_batches;
    bool has_tried_all;  /* An outage has been logged since the last connection. */
    const char *problem; /* Why the uplink is not connected, or "" if it is. */
};

struct uplink;

struct uplink *uplink_create(const struct uplink_setup *setup);
void uplink_destroy(struct uplink *uplink); /* Accepts NULL. */

/* Tells the uplink that the spool has a new batch, or the boost queue an answer. Safe from any
 * thread. */
void uplink_wake(struct uplink *uplink);
/* Shortens retry delays and timeouts, for an agent that exits as soon as its spool is empty. */
void uplink_hurry(struct uplink *uplink);

struct uplink_status uplink_status(const struct uplink *uplink);
