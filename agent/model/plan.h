/* What is sampled and where: the part of a batch that is the same in all of a run's batches. */
#pragma once
#include <linux/perf_event.h>

#include "agent/model/workload.h"
#include "shared/wire/wire.h"

/* Where a value lies in a tracepoint's data. */
struct raw_field {
    uint32_t offset, size; /* A size of 0 if there is none. */
};

/* Where the records of offcpu come from. */
struct offcpu_source {
    uint64_t budget_hz;          /* For stacks, on each CPU; 0 if the user fixed the period. */
    bool has_stacks;             /* The kernel lets us sample a switch. */
    uint64_t wakeup_id;          /* Of sched:sched_wakeup; 0 without tracepoints. */
    struct raw_field state, tid; /* In sched:sched_switch. */
    struct raw_field woken_tid;  /* In sched:sched_wakeup. */
};

struct plan_event {
    char *name;
    enum wire_method method;
    struct perf_event_attr attr; /* As its records were written. */
    uint32_t lbr_depth;          /* The hardware's, or 0. */
    bool has_rate_budget;        /* Its frequency is a limit, and not a goal. */
    bool wants_most_precise;     /* attr.precise_ip may be lowered to what the processor offers. */
    bool is_offcpu;              /* Then attr describes its stacks, and its weights are times. */
    struct offcpu_source offcpu;
};

/* Owns its strings. */
struct plan {
    char *host, *arch, *kernel, *cpu_model;
    unsigned cpu_count;
    struct labels labels;
    ARRAY(struct plan_event) events;
    bool keeps_raw_stacks;
    bool stitches_lbr;
    bool is_imported; /* Then every sample is kept, and only pipeline_flush ends a batch. */
};

/* Fills in this machine's details, and its name unless there is one. */
void plan_describe_this_host(struct plan *plan);
void plan_deinit(struct plan *plan);

static inline bool plan_event_has_lbr(const struct plan_event *event)
{
    return (event->attr.sample_type & PERF_SAMPLE_BRANCH_STACK) &&
           (event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK);
}

static inline bool plan_event_stitches(const struct plan *plan, const struct plan_event *event)
{
    return plan->stitches_lbr && plan_event_has_lbr(event);
}

/* Bits of perf_event_attr that are newer than the headers that we build with. */
enum attr_flag {
    ATTR_DEFER_CALLCHAIN = 38,
    ATTR_DEFER_OUTPUT = 39,
};

bool plan_defers_chains(const struct plan *plan);
bool attr_has_flag(const struct perf_event_attr *attr, enum attr_flag flag);
void attr_set_flag(struct perf_event_attr *attr, enum attr_flag flag, bool is_set);
