/* Keeps a clock event's totals right when the target starts many short threads or processes. It
 * serves only targets whose events are inherited. Only the sampler thread uses it. */
#pragma once
#include "agent/model/record.h"
#include "agent/perf/picker.h"
#include "agent/perf/streams.h"

/* What has happened since the step was last chosen. */
struct churn_window {
    uint64_t start_ns, exits;
    uint64_t lifetimes_ns; /* Of the threads that exited. */
    uint64_t sampled_ns;
};

struct churn {
    const struct plan_event *event;

    /* Private. */
    struct streams *streams;
    /* The event's ordinary stream, and then its fine streams from the longest period on. */
    struct stream *steps[1 + FINE_STREAMS];
    size_t step_count;
    uint64_t period_ns;       /* The period that the user asked for. */
    size_t step, former_step; /* Whose samples are used from switched_ns on, and before it. */
    uint64_t switched_ns;
    unsigned repeats_left; /* How many more times the kernel is told of that switch. */
    uint64_t ring_span_ns; /* A step is used only if a ring holds its samples of this much time. */
    int64_t missed_ns;     /* The estimate of unsampled time, less the tolerated share. */
    struct churn_window window;
    struct map unpaired; /* By tid, the time of a fork or exit record whose partner has not come. */
    struct map sampled;  /* The set of steps, CPUs and tids that have had a fine sample. */
    struct picker picker; /* Thins the fine samples to the requested period. */
    uint64_t lost_ns;     /* The weight of lost samples that is not yet reported. */
    uint64_t fine_samples;
    uint64_t unseen_threads; /* About how many were shorter than the period in use. */
};

/* The fine stream that is in use at the time of a sample. It is zeroed if there is none. */
struct fine_sample {
    uint64_t period_ns;
    uint64_t weight_ns; /* What the sample stands for if it is from that stream, and else 0. */
};

/* Borrows the streams. Returns false if the event of `ordinary` has no fine streams. */
bool churn_init(struct churn *churn, struct streams *streams, struct stream *ordinary);
void churn_deinit(struct churn *churn);

/* Call this for every metadata record. */
void churn_note_metadata(struct churn *churn, const struct record *record);
/* Call this for every sample of any of the event's streams. */
struct fine_sample churn_weigh_sample(struct churn *churn, const struct stream *stream, int cpu,
                                      const struct record *record);
/* Returns whether to keep a sample that has been weighed and is not from a boost stream, and sets
 * its weight. */
bool churn_keeps_sample(struct churn *churn, struct record *record, struct fine_sample fine);
/* Converts a number of records that a stream's ring has lost to samples at the requested rate. */
uint64_t churn_lost_samples(struct churn *churn, const struct stream *stream, uint64_t records);

/* Chooses the stream to use from now on. Call it after each drain of the rings. Returns whether
 * rings may have been added. `walk_ns` is what reading a runtime's frames adds to a sample. */
bool churn_adapt(struct churn *churn, uint64_t now_ns, uint64_t walk_ns);
