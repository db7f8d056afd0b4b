/* What stitching remembers of each thread from batch to batch.
 *
 * A batch's indexes mean nothing in the next one, so frames are kept as places: a binary that the
 * history itself numbers, and an offset. One thread per history. */
#pragma once
#include "collector/store/model.h"

struct place {
    uint64_t offset;
    uint32_t binary;
    bool is_return;
};

/* The thread's previous LBR call stack, newest call first, with whatever was stitched to it. */
struct lbr_memory {
    ARRAY(struct lbr_call {
        struct place from;
        uint32_t check;
    })
    calls;
    uint32_t recorded_count; /* How many of them the hardware held. */
    int32_t hw_index;
};

struct thread_history {
    struct lbr_memory lbr;
    size_t bytes; /* Kept up to date through history_account. */
    uint64_t last_batch;
};

struct history;

struct history *history_create(size_t max_bytes);
void history_destroy(struct history *history); /* Accepts NULL. */

/* Starts on a batch, to whose binaries and locations it may add; the names of added binaries go to
 * batch->owned_names. Threads that were idle longest are forgotten here if memory is short. */
void history_begin(struct history *history, struct unwound_batch *batch);

/* The key tells the thread from every other of any host. NULL while the budget is spent. */
struct thread_history *history_thread(struct history *history, struct map_key key);
void history_account(struct history *history, struct thread_history *thread, size_t bytes);

/* Between the current batch's locations and places. */
struct place history_place(struct history *history, uint32_t location);
uint32_t history_location(struct history *history, struct place place);

static inline bool place_equal(struct place a, struct place b)
{
    return a.offset == b.offset && a.binary == b.binary && a.is_return == b.is_return;
}
