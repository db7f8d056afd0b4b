/* A frame is granted memory as its bytes arrive, so a slow sender holds only what it has sent, and
 * a header that announces a large frame holds nothing. Four rules keep that fair and live:
 *
 * - Frames that are granted in part hold at most PARTIAL_BYTES together. Beyond that, a frame waits
 *   until it can be granted whole. There is always room left for that, so half-received frames
 *   cannot deadlock.
 * - A grant must leave as much free as its frame's size. Large frames therefore never take the room
 *   that frames of half their size need, however many they are.
 * - Waiting frames are served in the order in which they asked. But while the first one waits for
 *   other senders, and not just for the store, frames of other sizes may pass it.
 * - When frames wait for other senders, the slow sender that holds the most must give way. */
#include "collector/ingest/receive_budget.h"

#define PARTIAL_BYTES (32 * MIB)
/* A tiny batch counts as this much, because its task takes memory too. */
#define MIN_FRAME_BYTES (4 * KIB)
/* Slow senders give way until this much is left for batches that wait for the store. */
#define MIN_QUEUE_BYTES (16 * MIB)

enum {
    GRACE_MS = 2000, /* No sender is called slow before the collector has waited this long. */
};

void receive_budget_init(struct receive_budget *budget, void (*on_granted)(struct receive_share *))
{
    *budget = (struct receive_budget){.on_granted = on_granted};
    for (size_t i = 0; i < FRAME_SIZE_CLASSES; i++)
        TAILQ_INIT(&budget->waiting[i]);
    TAILQ_INIT(&budget->holders);
}

static size_t size_class(const struct receive_share *share)
{
    size_t class = 0;
    while (class + 1 < FRAME_SIZE_CLASSES && share->frame_bytes > MIN_FRAME_BYTES << class)
        class += 1;
    return class;
}

static bool is_granted_whole(const struct receive_share *share)
{
    return share->granted_bytes == share->frame_bytes;
}

/* Returns what a waiting share could hold if the store's queue held queued_bytes, or 0 if it would
 * have to go on waiting. */
static size_t possible_grant(const struct receive_budget *budget, const struct receive_share *share,
                             size_t queued_bytes)
{
    size_t bytes = share->wanted_bytes;
    /* A partial grant too must leave its own size free, for the senders that have sent less. */
    if (budget->partial_bytes - share->granted_bytes + 2 * bytes > PARTIAL_BYTES)
        bytes = share->frame_bytes;
    size_t others = budget->receiving_bytes - share->granted_bytes + queued_bytes;
    return others + bytes + share->frame_bytes <= RECEIVE_BUDGET_BYTES ? bytes : 0;
}

static void set_grant(struct receive_budget *budget, struct receive_share *share, size_t bytes)
{
    if (share->granted_bytes > 0)
        TAILQ_REMOVE(&budget->holders, share, holder_link);
    if (!is_granted_whole(share))
        budget->partial_bytes -= share->granted_bytes;
    budget->receiving_bytes += bytes - share->granted_bytes;
    share->granted_bytes = bytes;
    if (!is_granted_whole(share))
        budget->partial_bytes += bytes;
    if (bytes > 0)
        TAILQ_INSERT_TAIL(&budget->holders, share, holder_link);
}

static void stop_waiting(struct receive_budget *budget, struct receive_share *share)
{
    TAILQ_REMOVE(&budget->waiting[size_class(share)], share, waiting_link);
    budget->waiting_count--;
    share->is_waiting = false;
}

/* Returns the share that has waited longest, outside the size classes whose bits are set. */
static struct receive_share *first_waiting(const struct receive_budget *budget, unsigned skipped)
{
    struct receive_share *first = NULL;
    for (size_t i = 0; i < FRAME_SIZE_CLASSES; i++) {
        struct receive_share *share = TAILQ_FIRST(&budget->waiting[i]);
        if (share && !(skipped & 1U << i) && (!first || share->ticket < first->ticket))
            first = share;
    }
    return first;
}

/* Grants what can be granted now. on_granted is not called for the share that is asking. */
static void serve_waiting(struct receive_budget *budget, const struct receive_share *asking)
{
    unsigned skipped = 0;
    for (struct receive_share *share; (share = first_waiting(budget, skipped));) {
        size_t bytes = possible_grant(budget, share, budget->queued_bytes);
        if (bytes > 0) {
            stop_waiting(budget, share);
            set_grant(budget, share, bytes);
            if (share != asking)
                budget->on_granted(share);
        } else if (possible_grant(budget, share, 0) > 0) {
            return; /* The store will make room, and later frames must not take it. */
        } else {
            skipped |= 1U << size_class(share);
        }
    }
}

bool receive_budget_request(struct receive_budget *budget, struct receive_share *share,
                            size_t frame_bytes, size_t arrived_bytes)
{
    if (share->is_waiting || arrived_bytes <= share->granted_bytes)
        return !share->is_waiting;
    share->frame_bytes = MAX(frame_bytes, MIN_FRAME_BYTES);
    share->wanted_bytes = arrived_bytes < frame_bytes ? arrived_bytes : share->frame_bytes;
    share->ticket = ++budget->last_ticket;
    share->is_waiting = true;
    budget->waiting_count++;
    TAILQ_INSERT_TAIL(&budget->waiting[size_class(share)], share, waiting_link);
    serve_waiting(budget, share);
    return !share->is_waiting;
}

void receive_budget_release(struct receive_budget *budget, struct receive_share *share)
{
    if (share->is_waiting)
        stop_waiting(budget, share);
    set_grant(budget, share, 0);
    *share = (struct receive_share){0};
    serve_waiting(budget, NULL);
}

void receive_budget_hold_batch(struct receive_budget *budget, size_t bytes)
{
    budget->queued_bytes += MAX(bytes, MIN_FRAME_BYTES);
}

void receive_budget_release_batch(struct receive_budget *budget, size_t bytes)
{
    budget->queued_bytes -= MAX(bytes, MIN_FRAME_BYTES);
    serve_waiting(budget, NULL);
}

bool receive_share_keeps_pace(struct receive_share *share, size_t received_bytes,
                              int64_t elapsed_ms)
{
    /* The lag never falls below zero, so a fast start earns no time for a stall later. */
    size_t new_bytes = received_bytes - share->received_bytes;
    int64_t earned_ms = (int64_t)(new_bytes * 1000 / TRICKLE_BYTES_PER_S);
    share->lag_ms = MAX(share->lag_ms + elapsed_ms - earned_ms, 0);
    share->received_bytes = received_bytes;
    bool ends_second = (share->awaited_ms + elapsed_ms) / 1000 > share->awaited_ms / 1000;
    share->awaited_ms += elapsed_ms;
    if (ends_second) {
        share->is_slow = received_bytes - share->received_before_this_second < SLOW_BYTES_PER_S;
        share->received_before_this_second = received_bytes;
    }
    return share->lag_ms < TRICKLE_TIMEOUT_MS;
}

static bool has_frame_waiting_for_senders(const struct receive_budget *budget)
{
    for (size_t i = 0; i < FRAME_SIZE_CLASSES; i++) {
        const struct receive_share *share = TAILQ_FIRST(&budget->waiting[i]);
        if (share && possible_grant(budget, share, MIN_QUEUE_BYTES) == 0)
            return true;
    }
    return false;
}

struct receive_share *receive_budget_find_obstacle(const struct receive_budget *budget)
{
    if (!has_frame_waiting_for_senders(budget))
        return NULL;
    struct receive_share *obstacle = NULL, *share;
    size_t largest_in_grace = 0;
    bool has_spared_one = false;
    TAILQ_FOREACH(share, &budget->holders, holder_link)
    {
        if (share->is_waiting)
            continue;
        /* The oldest whole grant that still moves is spared. Otherwise many agents on slow links
         * could push each other out for ever. */
        if (!has_spared_one && is_granted_whole(share) && share->awaited_ms >= GRACE_MS &&
            share->lag_ms < GRACE_MS / 2)
            has_spared_one = true;
        else if (share->awaited_ms < GRACE_MS)
            largest_in_grace = MAX(largest_in_grace, share->granted_bytes);
        else if (share->is_slow && (!obstacle || share->granted_bytes >= obstacle->granted_bytes))
            obstacle = share;
    }
    /* A small holder stays while a much larger one may yet prove to be slow. */
    return obstacle && 2 * obstacle->granted_bytes > largest_in_grace ? obstacle : NULL;
}
