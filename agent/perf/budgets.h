/* Three budgets that the sampler thread uses to limit its cost on a busy machine. */
#pragma once
#include "agent/model/record.h"
#include "agent/perf/streams.h"

/* The rate budget records every occurrence of an event while it is rare, and samples it at a
 * limited rate while it is frequent.
 *
 * Neither of the kernel's modes can do both. Frequency mode handles a frequent event well, but it
 * sometimes skips occurrences of a rare one, and it misjudges short bursts. A period of 1 is exact,
 * but a frequent event then floods its ring and slows the program. So the event is opened twice, as
 * a thinned stream and an exact stream. Each drain uses the samples of one and discards those of
 * the other. The exact stream is disabled while the event is frequent. */
struct rate_budget {
    struct stream *thinned, *exact;

    /* Private. */
    bool is_fast;
    uint64_t window_start_ns, window_start_weight;
};

/* Decides which of the event's two streams the coming drain of the rings uses, and has the other's
 * samples discarded. Call it after ring_snapshot. */
void rate_budget_choose(struct rate_budget *budget, uint64_t now_ns);

/* The switch budget limits the stacks and wake-ups that offcpu records on the busiest CPU.
 *
 * The kernel cannot change the period of an inherited event, but it can disable the event. So the
 * stack event is opened once for each of several periods, called steps, and only one step is
 * enabled at a time. The periods above 1 are prime, so that a program that cycles through a few
 * kinds of wait is sampled in all of them. */
#define SWITCH_BUDGET_STEPS 4
extern const uint64_t switch_budget_periods[SWITCH_BUDGET_STEPS];

struct switch_counts {
    uint64_t switches, wakeups;
};

struct switch_budget {
    uint64_t hz; /* The stack samples allowed per second on one CPU, or 0 for no limit. */
    struct stream *steps[SWITCH_BUDGET_STEPS];
    struct stream *wakeups; /* May be NULL. */
    size_t step;            /* The index of the enabled step. */

    /* Private. */
    uint64_t window_start_ns, wakeups_resume_ns;
    ARRAY(struct switch_counts) counts; /* By CPU, since window_start_ns. */
};

/* Borrows the streams. Without the offcpu event, the budget has no effect. The caller frees
 * budget->counts. */
void switch_budget_init(struct switch_budget *budget, struct streams *streams);

/* Counts one record. Call it for every record in a CPU's ring of context switches. */
void switch_budget_count(struct switch_budget *budget, int cpu, const struct record *record);
/* Chooses the period of the off-CPU stack samples, and pauses or resumes the recording of wake-ups,
 * according to the records counted so far. */
void switch_budget_choose(struct switch_budget *budget, uint64_t now_ns);

/* The wake budget limits how often metadata records (mappings, names, forks and exits) wake the
 * sampler thread.
 *
 * The sampler normally reads a metadata record at once, because a process's files and cgroup can be
 * found only while the process lives. But a build writes thousands of records a second, and each
 * wake-up costs more than processing its record. So after a burst of wake-ups, the sampler lets
 * records accumulate for a few milliseconds. The budget is a token bucket, and a zeroed struct is a
 * full one. */
#define WAKE_BUDGET_DELAY_MS 5 /* The longest time that a record waits to be read. */
#define WAKE_BUDGET_BURST 100

struct wake_budget {
    bool is_unlimited;

    /* Private. */
    bool has_records, is_filling; /* Set by wake_budget_note, cleared by wake_budget_charge. */
    int64_t spent_until_ms;
};

/* Records how full a metadata ring was when the sampler read it. */
void wake_budget_note(struct wake_budget *budget, size_t filled_bytes, size_t ring_bytes);
/* Counts one wake-up of the sampler against the budget. Returns for how many milliseconds the
 * sampler should not poll the metadata rings. */
int wake_budget_charge(struct wake_budget *budget, int64_t now_ms);
