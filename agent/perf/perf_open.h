/* Opens perf events, probes which features the kernel allows, and explains its errors. */
#pragma once
#include "agent/model/plan.h"
#include "agent/perf/target.h"

/* Calls perf_event_open. Returns a descriptor, or -1 with errno set. */
int perf_open(const struct perf_event_attr *attr, int pid, int cpu, unsigned long flags);
int perf_open_in_group(const struct perf_event_attr *attr, int pid, int cpu, int leader_fd,
                       unsigned long flags);

/* Returns the attributes of a disabled event that counts nothing and needs no privileges. */
struct perf_event_attr perf_dummy_attr(void);

struct perf_features {
    bool kernel_samples;
    bool kernel_symbols; /* The kernel can report the functions that it generates. */
    bool lost_counts;    /* PERF_FORMAT_LOST is supported. */
    bool deferred_chains;
};

/* Tries each feature to see whether the kernel has it. Fails if no event at all can be opened. */
bool perf_probe(struct perf_features *features, struct error *err);

/* Adjusts the event's optional settings (deferred callchains, precision, guest filter and rate
 * limit) to what this kernel and processor support. */
void perf_adapt_event(struct plan_event *event, const struct perf_features *features);
/* Restricts all events to user code. Returns the first event that occurs only in the kernel and so
 * would give no samples, or NULL. */
const struct plan_event *perf_exclude_kernel(struct plan *plan);

/* Debian and Ubuntu add levels of kernel.perf_event_paranoid at which CAP_PERFMON is not enough. */
bool perf_needs_sys_admin(void);
/* Returns the highest rate that stays well clear of the kernel's throttling. */
uint64_t perf_unthrottled_hz(void);
/* Fills err with the likely cause of perf_open's errno, and returns false. event may be NULL. */
bool perf_explain_failure(const struct plan_event *event, enum target_kind target, int pid,
                          struct error *err);
/* Returns a message that says why kernel code cannot be sampled. The caller frees it. */
char *perf_explain_user_only(const struct perf_features *features);

/* The offcpu event is built from up to three kernel events. A small record of every context switch
 * gives the times. A sample just before the switch gives the stack; it is large and slow, so it has
 * a budget. The sched_wakeup tracepoint tells when a sleeping thread became runnable. */

/* Chooses the best kernel events that the agent's privileges allow, and logs what is missing. */
void offcpu_choose_sources(struct plan_event *event, const struct perf_features *features);

struct perf_event_attr offcpu_stacks_attr(const struct plan_event *event, uint64_t period);
/* Records of context switches and of wake-ups have the same layout, so they can share a ring. */
struct perf_event_attr offcpu_switches_attr(void);
struct perf_event_attr offcpu_wakeups_attr(const struct plan_event *event);

/* Returns a message that says what offcpu cannot measure with the kernel events that were chosen,
 * and how to fix that. Returns NULL if nothing is missing. */
const char *offcpu_limitation(const struct plan_event *event);
