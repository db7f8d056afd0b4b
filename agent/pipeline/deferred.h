/* Joins samples with their deferred user callchains.
 *
 * With deferred unwinding, a sample's chain ends with a cookie instead of user frames. When the
 * thread next returns to user code, the kernel writes one record with the user frames for all
 * samples that have this cookie. The samples wait here for that record. Each is emitted exactly
 * once, with its user frames if they arrived and without them otherwise.
 *
 * This step comes before the scrubber, which needs the whole chain, so it only joins raw records
 * and never drops a value. One thread at a time. */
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
    /* Receives each finished sample, with a copy of its thread as of the sample's time. */
    void (*emit)(void *context, uint32_t event, const struct record *record,
                 const struct thread *thread);
    void *context;

    /* Private. */
    struct map waits; /* By tid. */
    ARRAY(struct deferred_exit) exits;
    ARRAY(uint64_t) joined;
    size_t bytes;
    uint64_t swept_ns;
};

/* Drops any samples that are still waiting. */
void deferred_deinit(struct deferred *deferred);

/* Holds a sample until its chain arrives. Returns false, and does nothing, if the sample has no
 * cookie. */
bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread);
/* Returns whether any sample waits for this callchain record. The kernel also writes such records
 * for other events and other profilers. */
bool deferred_is_waiting(const struct deferred *deferred, const struct record *record);
/* Adds a record for which deferred_is_waiting is true. process is the thread's process at the time
 * of the record. */
void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process);
/* Notes that a thread exits. The time may be later than that of the records added so far. */
void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns);

/* Emits the samples whose thread has exited or that have waited too long, without user frames. */
void deferred_advance(struct deferred *deferred, uint64_t time_ns);
/* Emits all waiting samples now. */
void deferred_release_all(struct deferred *deferred);
