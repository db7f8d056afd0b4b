/* perf_event_open, what this kernel permits, and why it says no. */
#pragma once
#include "agent/model/plan.h"
#include "agent/perf/target.h"

/* Returns a descriptor, or -1 with errno set. */
int perf_open(const struct perf_event_attr *attr, int pid, int cpu, unsigned long flags);

/* A disabled event that counts nothing, and that any user may open. */
struct perf_event_attr perf_dummy_attr(void);

struct perf_features {
    bool kernel_samples;
    bool build_ids;   /* In mapping records. */
    bool lost_counts; /* PERF_FORMAT_LOST. */
    bool deferred_chains;
};

/* Fails if no event at all can be opened. */
bool perf_probe(struct perf_features *features, struct error *err);

/* Lowers what the event leaves open to what this kernel and processor offer. */
void perf_settle_event(struct plan_event *event, const struct perf_features *features);

/* These fill err with the cause of errno and its remedy, and return false. event may be NULL. */
bool perf_explain_refusal(const struct plan_event *event, enum target_kind target, int pid,
                          struct error *err);
/* Why kernel code cannot be sampled, as text for the caller to free. */
char *perf_explain_user_only(const struct perf_features *features);
