/* The kernel's events behind offcpu. A record of every switch gives the times, and is small and
 * cheap. A sample before the switch gives the stack, and is neither, so it has a budget. */
#pragma once
#include "agent/perf/perf_open.h"

/* Chooses the best events that the kernel and our privileges offer, and logs what is missing. */
void offcpu_settle_sources(struct plan_event *event, const struct perf_features *features);

struct perf_event_attr offcpu_stacks_attr(const struct plan_event *event, uint64_t period);
/* These two write records of one layout, and can share a ring. */
struct perf_event_attr offcpu_switches_attr(void);
struct perf_event_attr offcpu_wakeups_attr(const struct plan_event *event);

/* What a settled event will lack and the remedy, or NULL. */
const char *offcpu_shortcoming(const struct plan_event *event);
