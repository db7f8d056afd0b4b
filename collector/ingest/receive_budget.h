/* Shares out the memory for wire frames that are being read or are not yet stored, and decides
 * which senders are too slow. It knows nothing of sockets or clocks. One thread per budget. */
#pragma once
#include <stdint.h>
#include <sys/queue.h>

#include "shared/base/memory.h"

#define RECEIVE_BUDGET_BYTES (96 * MIB)

enum {
    /* A sender that falls this far behind this rate, inside a wire frame, is a trickle. */
    TRICKLE_BYTES_PER_S = 1 << 10,
    TRICKLE_TIMEOUT_MS = 20000,
    /* A sender below this rate may lose its memory to agents that are waiting for it. */
    SLOW_BYTES_PER_S = 32 << 10,
    FRAME_SIZE_CLASSES = 13, /* One for each power of two, from 4 KiB to 16 MiB. */
};

/* One connection's part of the budget, for the wire frame that it is reading. It starts as zeroes,
 * and callers only read it. */
struct receive_share {
    size_t frame_bytes;   /* The frame's size, or 0 before the first request. */
    size_t granted_bytes; /* How much of the frame the connection may hold. */
    bool is_waiting;

    size_t wanted_bytes;
    uint64_t ticket; /* Gives the order in which the waiting shares asked. */
    TAILQ_ENTRY(receive_share) waiting_link, holder_link;

    /* These times count only while the collector waits for the sender. */
    int64_t awaited_ms, lag_ms;
    size_t received_bytes, received_before_this_second;
    bool is_slow;
};

TAILQ_HEAD(receive_shares, receive_share);

struct receive_budget {
    /* Called when a waiting share has been granted more. It must not call into the budget. */
    void (*on_granted)(struct receive_share *share);
    size_t receiving_bytes; /* Granted for frames that are being read. */
    size_t partial_bytes;   /* The part of that whose frames have only been granted in part. */
    size_t queued_bytes;    /* Batches that are not yet stored. */
    size_t waiting_count;
    uint64_t last_ticket;
    struct receive_shares waiting[FRAME_SIZE_CLASSES];
    struct receive_shares holders; /* In the order of their latest grants. */
};

void receive_budget_init(struct receive_budget *budget, void (*on_granted)(struct receive_share *));

/* Asks for room for the first arrived_bytes of a frame. If it returns false, the connection must
 * stop reading until on_granted is called. The grant may cover the whole frame. */
bool receive_budget_request(struct receive_budget *budget, struct receive_share *share,
                            size_t frame_bytes, size_t arrived_bytes);
/* Takes back what the share holds or waits for, and resets it for the next frame. */
void receive_budget_release(struct receive_budget *budget, struct receive_share *share);

/* Counts a batch until it is stored. Call it before releasing the share that the batch came in. */
void receive_budget_hold_batch(struct receive_budget *budget, size_t bytes);
void receive_budget_release_batch(struct receive_budget *budget, size_t bytes);

/* Records that the collector has waited for the sender for elapsed_ms more, and how much of the
 * frame it has by now. Returns false if the sender is a trickle. */
bool receive_share_keeps_pace(struct receive_share *share, size_t received_bytes,
                              int64_t elapsed_ms);
/* Returns a slow sender whose memory waiting agents need, or NULL. */
struct receive_share *receive_budget_find_obstacle(const struct receive_budget *budget);
