/* The stacks that stitching keeps for each thread, from one batch to the next.
 *
 * A location's `binary` is an index into a table, and each batch has a table of its own. The
 * history therefore has its own table of binaries, and every struct location in this header refers
 * to that table. Only one thread may use a history. */
#pragma once
#include "collector/model/sample.h"

/* The thread's previous LBR call stack, newest call first, including the calls stitched to it. */
struct lbr_history {
    ARRAY(struct lbr_call {
        struct location from;
        uint32_t check; /* As in struct sample_branch. */
    })
    calls;
    uint32_t recorded_count; /* How many of the calls came from the hardware. */
    int32_t hw_index;        /* The LBR slot of the newest call, or -1 if it is unknown. */
};

/* The frames of the thread's complete and stitched DWARF stacks, each linked to its caller. A
 * frame's number is its index in `known` plus one. */
struct frame_tree {
    ARRAY(struct known_frame {
        struct location location;
        uint32_t caller; /* The caller's number, or 0 for an outermost frame. */
        uint32_t depth;  /* 1 for an outermost frame. */
    })
    known;
    struct map by_position; /* (stack pointer, location) -> the frame's number */
    /* The latest complete stack, outermost frame first. The next stack usually has the same outer
     * frames, and finding them here saves their hash lookups. */
    ARRAY(struct latest_frame {
        uint64_t sp;
        uint32_t number;
    })
    latest;
};

/* A stack as indexes into the current batch's locations, leaf first. */
struct location_list {
    ARRAY(uint32_t) locations;
};

struct thread_history {
    struct lbr_history lbr;
    struct frame_tree frames;
    size_t bytes;
    uint64_t last_batch; /* The number of the latest batch that used this thread. */
};

struct history;

struct history *history_create(size_t max_bytes);
void history_destroy(struct history *history); /* Accepts NULL. */

/* Starts a batch. If the history is short of memory, the threads that have been idle longest are
 * deleted now. */
void history_begin(struct history *history, struct sample_batch *batch);
/* Deletes every thread that the current batch has used, so that nothing from the batch remains. */
void history_discard_batch(struct history *history);

/* Returns a thread's history, which starts empty, or NULL while the memory budget is used up. The
 * key must differ between any two threads, even on different hosts. */
struct thread_history *history_thread(struct history *history, struct map_key key);
bool history_has_thread(const struct history *history, struct map_key key);
/* Counts a thread's memory against the budget again. Call it after adding to the thread. */
void history_update_size(struct history *history, struct thread_history *thread);

/* Converts the current batch's location at `index` to one that refers to the history's binaries. */
struct location history_import_location(struct history *history, uint32_t index);
/* Converts a location of the history to an index into the current batch's locations. It may add a
 * location and a binary to the batch, which then owns the binary's strings. */
uint32_t history_export_location(struct history *history, struct location location);
