/* What stitching remembers of each thread from batch to batch.
 *
 * A batch's indexes mean nothing in the next one, so frames are kept as places: a binary that the
 * history itself numbers, and an offset. One thread per history. */
#pragma once
#include "collector/model/sample.h"

/* The thread's previous LBR call stack, newest call first, with whatever was stitched to it. */
struct lbr_memory {
    ARRAY(struct lbr_call {
        struct location from;
        uint32_t check;
    })
    calls;
    uint32_t recorded_count; /* How many of them the hardware held. */
    int32_t hw_index;
};

/* The frames of the thread's whole DWARF stacks. They are numbered from 1. */
struct frame_memory {
    ARRAY(struct known_frame {
        struct location place;
        uint32_t caller; /* 0 for the outermost. */
        uint32_t depth;
    })
    known;
    struct map by_position;
    /* The latest whole stack, outermost first. The next one mostly starts alike. */
    ARRAY(struct latest_frame {
        uint64_t sp;
        uint32_t number;
    })
    latest;
};

/* A stack as locations of the current batch, leaf first. */
struct location_list {
    ARRAY(uint32_t) locations;
};

struct thread_history {
    struct lbr_memory lbr;
    struct frame_memory frames;
    size_t bytes;
    uint64_t last_batch;
};

struct history;

struct history *history_create(size_t max_bytes);
void history_destroy(struct history *history); /* Accepts NULL. */

/* Starts on a batch, to whose binaries and locations it may add; the names of added binaries go to
 * batch->owned_names. Threads that were idle longest are forgotten here if memory is short. */
void history_begin(struct history *history, struct sample_batch *batch);

/* The key tells the thread from every other of any host. NULL while the budget is spent. */
struct thread_history *history_thread(struct history *history, struct map_key key);
bool history_knows(const struct history *history, struct map_key key);
/* Call after a thread's memories have grown. */
void history_account(struct history *history, struct thread_history *thread);

/* Between the current batch's locations and places. */
struct location history_place(struct history *history, uint32_t location);
uint32_t history_location(struct history *history, struct location place);
