/* Keeps the stacks and the wake-ups of offcpu to their budgets on the busiest CPU.
 *
 * The period of an inherited event cannot be changed, but the event can be disabled. So it is
 * opened with several periods, and one of them is enabled at a time. They are prime, so that a
 * program that cycles through a few kinds of wait is sampled in each. One thread at a time. */
#pragma once
#include "agent/model/record.h"
#include "agent/perf/streams.h"

enum {
    SWITCH_BUDGET_STEPS = 4
};

extern const uint64_t switch_budget_periods[SWITCH_BUDGET_STEPS];

struct switch_counts {
    uint64_t switches, wakeups;
};

struct switch_budget {
    uint64_t hz; /* 0 if there is nothing to keep. */
    struct stream *steps[SWITCH_BUDGET_STEPS];
    struct stream *wakeups; /* May be NULL. */
    size_t step;

    /* Private. */
    uint64_t window_start_ns, wakeups_resume_ns;
    ARRAY(struct switch_counts) counts; /* In the window, by CPU. */
};

/* Borrows the streams, which need not have offcpu among them. */
void switch_budget_init(struct switch_budget *budget, struct streams *streams);
void switch_budget_deinit(struct switch_budget *budget);

/* Takes every record from the ring of switches on that CPU. */
void switch_budget_count(struct switch_budget *budget, int cpu, const struct record *record);
/* Changes the period if the switches up to now call for it. */
void switch_budget_choose(struct switch_budget *budget, uint64_t now_ns);
