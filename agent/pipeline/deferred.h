/* Joins raw samples with their deferred user callchains, before scrubbing. One thread at a time.
 *
 * With deferred unwinding, a sample's chain ends with a cookie instead of user frames. When the
 * thread next returns to user code, the kernel writes one record with the user frames for all
 * samples that have this cookie. The samples wait here for that record. Each is emitted exactly
 * once, with its user frames if they arrived and without them otherwise. */
#pragma once
#include "agent/process/tracker.h"

#define DEFERRED_MAX_BYTES (8 * MIB)
#define DEFERRED_CONTEXT ((uint64_t)-640) /* PERF_CONTEXT_USER_DEFERRED. */
#define DEFERRED_MAX_WAIT_S 60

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
    struct buffer joined;
    size_t bytes;
    uint64_t swept_ns;
};

void deferred_deinit(struct deferred *deferred); /* Drops the samples that still wait. */

/* Holds a sample until its chain arrives. Returns false, and does nothing, if it has no cookie. */
bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread);
/* Returns whether a sample waits for this chain. Other events and profilers cause chains too. */
bool deferred_is_waiting(const struct deferred *deferred, const struct record *record);
/* Adds a record for which deferred_is_waiting is true. process is as of the record's time. */
void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process);
/* Notes that a thread exits. The time may be later than that of the records added so far. */
void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns);

/* Emits the samples whose thread has exited or that have waited too long, without user frames. */
void deferred_advance(struct deferred *deferred, uint64_t time_ns);
void deferred_release_all(struct deferred *deferred); /* Emits all waiting samples now. */
