/* The plan of an agent's run names its host and says which events it samples, and how. Every batch
 * carries a copy of the plan. */
#pragma once
#include <linux/perf_event.h>

#include "agent/model/workload.h"
#include "shared/wire/wire.h"

/* The position of a field in a tracepoint's raw data. */
struct raw_field {
    uint32_t offset, size; /* The size is 0 if the field is missing. */
};

/* Describes the kernel events that the offcpu event is built from. */
struct offcpu_source {
    uint64_t budget_hz;          /* Stacks per second per CPU; 0 with a fixed period. */
    bool has_stacks;             /* The kernel allows a sample at a context switch. */
    uint64_t wakeup_id;          /* The id of sched:sched_wakeup; 0 without tracepoints. */
    struct raw_field state, tid; /* Fields of sched:sched_switch. */
    struct raw_field woken_tid;  /* A field of sched:sched_wakeup. */
};

/* One event, as the agent opened it or as a recording describes it. */
struct plan_event {
    char *name;
    enum wire_method method;
    struct perf_event_attr attr; /* The attributes that the kernel writes its records with. */
    uint32_t lbr_depth;          /* How many calls the processor's LBR holds, or 0. */
    bool has_rate_budget;        /* attr.sample_freq is an upper limit and not a target. */
    bool wants_most_precise;     /* attr.precise_ip may be lowered to what the CPU offers. */
    bool is_offcpu;              /* It measures off-CPU time, and attr describes only its stacks. */
    struct offcpu_source offcpu;
};

/* A plan owns its strings. */
struct plan {
    char *host, *arch, *kernel, *cpu_model;
    char *distribution; /* The ID in the host's os-release, or NULL. */
    unsigned cpu_count;
    struct labels labels;
    ARRAY(struct plan_event) events;
    bool keeps_raw_stacks; /* --stack-data raw sends whole stack copies, not only addresses. */
    bool stitches_lbr;
    uint64_t max_boost_hz; /* The highest rate that a collector may ask for. */
    unsigned languages;  /* A bit for each enum language whose frames are read from its runtime. */
    char *target_cgroup; /* The target as /proc/PID/cgroup shows it, or NULL. */
    bool is_whole_host;  /* The target is the host, and not a cgroup or some processes. */
    /* The samples come from a perf.data file. The pipeline then keeps the idle task's samples too,
     * and ends a batch only in pipeline_flush. */
    bool is_imported;
};

/* Fills in the details of this machine. The host name is kept if it is already set. */
void plan_describe_this_host(struct plan *plan);
void plan_deinit(struct plan *plan);

static inline bool plan_event_has_lbr(const struct plan_event *event)
{
    return (event->attr.sample_type & PERF_SAMPLE_BRANCH_STACK) &&
           (event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK);
}

/* Returns whether the samples list all taken branches. With a filter, such as for calls only, the
 * code between two entries would not have run straight through. */
static inline bool plan_event_has_taken_branches(const struct plan_event *event)
{
    return (event->attr.sample_type & PERF_SAMPLE_BRANCH_STACK) &&
           (event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_ANY) && !plan_event_has_lbr(event);
}

static inline bool plan_event_stitches(const struct plan *plan, const struct plan_event *event)
{
    return plan->stitches_lbr && plan_event_has_lbr(event);
}

/* The build's kernel headers may be as old as Linux 5.10, which lacks these. */
#define PERF_FORMAT_LOST (1U << 4)
#ifndef PERF_RECORD_MISC_MMAP_BUILD_ID
#define PERF_RECORD_MISC_MMAP_BUILD_ID (1 << 14)
#endif

/* Bit numbers of perf_event_attr flags that the build's kernel headers may not have. */
enum attr_flag {
    ATTR_BUILD_ID = 34,
    ATTR_DEFER_CALLCHAIN = 38,
    ATTR_DEFER_OUTPUT = 39,
};

bool event_is_clock(const struct perf_event_attr *attr);
bool plan_defers_chains(const struct plan *plan);
bool attr_has_flag(const struct perf_event_attr *attr, enum attr_flag flag);
void attr_set_flag(struct perf_event_attr *attr, enum attr_flag flag, bool is_set);
