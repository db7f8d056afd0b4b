/* Accounts for the time during which the kernel throttled an event. One thread at a time. */
#pragma once
#include "agent/model/plan.h"
#include "agent/model/record.h"
#include "agent/pipeline/timer_tick.h"

/* Receives the number of samples that an event would have taken. */
typedef void throttles_report(void *context, uint32_t event, uint64_t count);

/* All fields are private. */
struct throttles {
    const struct plan *plan;
    throttles_report *report;
    void *context;
    ARRAY(struct throttle_pause) pauses; /* Those that have not ended, oldest first. */
    ARRAY(struct throttled_thread) threads;
    struct map thread_by_key; /* Maps an event and a tid to 1 + an index in threads. */
    ARRAY(double) fractions;  /* By event, the part of a sample that has not been reported. */
    struct timer_tick tick;
};

/* Borrows the plan. */
void throttles_init(struct throttles *throttles, const struct plan *plan, throttles_report *report,
                    void *context);
void throttles_deinit(struct throttles *throttles);

/* Adds a THROTTLE or UNTHROTTLE record. These and the samples must come in time order. */
void throttles_add_record(struct throttles *throttles, uint32_t event, const struct record *record);
/* Returns the throttled CPU time that a sample must carry in addition to its own period. */
uint64_t throttles_add_sample(struct throttles *throttles, uint32_t event,
                              const struct record *sample);
/* Reports the pauses that have not ended, and forgets all events and threads. */
void throttles_finish(struct throttles *throttles);

/* Returns false if throttles_add_sample would do nothing, which is the usual case. */
static inline bool throttles_are_active(const struct throttles *throttles)
{
    return throttles->threads.count > 0;
}
