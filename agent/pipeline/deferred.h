/* Joins raw samples with their deferred user callchains, before scrubbing. One thread at a time.
 *
 * With deferred unwinding, a sample's callchain ends with a cookie instead of user frames. The
 * cookie is an id that the kernel chooses. When the thread next returns to user code, the kernel
 * writes one record with the user frames for all samples that have this cookie. The samples wait
 * here for that record. Each is emitted exactly once, with its user frames if they arrived and
 * without them otherwise. */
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
    struct map waits; /* Maps a tid to the thread's samples that wait for a user callchain. */
    ARRAY(struct deferred_exit) exits;
    struct buffer joined;
    size_t bytes;
    uint64_t swept_ns;
};

void deferred_deinit(struct deferred *deferred); /* Drops the samples that still wait. */

/* Keeps a copy of a sample until the kernel delivers its user callchain in a later record. Returns
 * false, and does nothing, if the kernel did not defer this sample's callchain. */
bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread);
/* Returns whether a held sample needs the user callchain in this record. The kernel also writes
 * such records for other events and other profilers. */
bool deferred_is_waiting(const struct deferred *deferred, const struct record *record);
/* Completes and emits the samples that wait for this record's user callchain. deferred_is_waiting
 * must be true for the record. process is the sampled process at the record's time. */
void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process);
/* Notes that a thread exits. The time may be later than that of the records added so far. */
void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns);

/* Emits the samples whose thread has exited or that have waited too long, without user frames. */
void deferred_advance(struct deferred *deferred, uint64_t time_ns);
void deferred_release_all(struct deferred *deferred); /* Emits all waiting samples now. */
