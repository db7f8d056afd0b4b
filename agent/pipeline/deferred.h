/* Joins samples with their deferred user callchains.
 *
 * Such a sample's chain ends with a cookie. When its thread next returns to user code, the kernel
 * writes one record with the user frames for all samples with that cookie. Samples wait here for
 * it, and every one is passed on exactly once, with its user frames or without. One thread at a
 * time. */
#pragma once
#include "agent/process/tracker.h"

#define DEFERRED_MAX_BYTES (8 * MIB)
#define DEFERRED_CONTEXT ((uint64_t)-640) /* PERF_CONTEXT_USER_DEFERRED. */

enum {
    DEFERRED_MAX_WAIT_S = 60
};

struct deferred_exit {
    uint32_t tid;
    uint64_t time_ns;
};

struct deferred {
    /* thread is as it was at the sample's time. */
    void (*pass_on)(void *context, uint32_t event, const struct record *record,
                    const struct thread *thread);
    void *context;

    /* Private. */
    struct map waits; /* By tid. */
    ARRAY(struct deferred_exit) exits;
    ARRAY(uint64_t) joined;
    size_t bytes;
    uint64_t swept_ns;
};

/* Drops the samples that still wait. */
void deferred_deinit(struct deferred *deferred);

/* False, having done nothing, if the sample has no cookie. */
bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread);
/* Whether a record is of use; others come from other events, or other profilers. */
bool deferred_is_waiting(const struct deferred *deferred, const struct record *record);
/* Takes such a record. process is the thread's at the record's time. */
void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process);
/* May come ahead of its time. */
void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns);

/* Gives up on threads that have exited or waited too long. */
void deferred_advance(struct deferred *deferred, uint64_t time_ns);
void deferred_release_all(struct deferred *deferred);
