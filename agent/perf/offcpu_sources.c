#include "agent/perf/offcpu_sources.h"

#include <sched.h>

#include "agent/perf/tracepoint.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

struct perf_event_attr offcpu_stacks_attr(const struct plan_event *event, uint64_t period)
{
    struct perf_event_attr attr = event->attr;
    attr.sample_type |= PERF_SAMPLE_IP;
    attr.sample_period = period;
    /* A switch happens in the kernel, even if only the user frames are wanted. */
    attr.exclude_callchain_kernel = attr.exclude_kernel;
    attr.exclude_kernel = !event->offcpu.has_stacks;
    return attr;
}

struct perf_event_attr offcpu_switches_attr(void)
{
    struct perf_event_attr attr = perf_dummy_attr();
    attr.sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_RAW;
    attr.sample_id_all = attr.context_switch = attr.task = true;
    return attr;
}

struct perf_event_attr offcpu_wakeups_attr(const struct plan_event *event)
{
    struct perf_event_attr attr = offcpu_switches_attr();
    attr.type = PERF_TYPE_TRACEPOINT;
    attr.config = event->offcpu.wakeup_id;
    attr.sample_period = 1;
    attr.exclude_kernel = attr.context_switch = attr.task = false;
    return attr;
}

static bool use_tracepoints(struct plan_event *event, struct error *err)
{
    struct plan_event traced = *event;
    struct offcpu_source *source = &traced.offcpu;
    uint64_t switch_id;
    if (!tracepoint_find("sched", "sched_switch", &switch_id, err) ||
        !tracepoint_find("sched", "sched_wakeup", &source->wakeup_id, err) ||
        !tracepoint_find_field("sched/sched_switch", "prev_state", &source->state, err) ||
        !tracepoint_find_field("sched/sched_switch", "prev_pid", &source->tid, err) ||
        !tracepoint_find_field("sched/sched_wakeup", "pid", &source->woken_tid, err))
        return false;
    struct perf_event_attr wakeups = offcpu_wakeups_attr(&traced);
    AUTO_CLOSE fd = perf_open(&wakeups, -1, sched_getcpu(), 0);
    if (fd < 0)
        return error_errno(err, "opening sched:sched_wakeup");
    traced.attr.type = PERF_TYPE_TRACEPOINT;
    traced.attr.config = switch_id;
    traced.attr.sample_type |= PERF_SAMPLE_RAW;
    *event = traced;
    return true;
}

void offcpu_settle_sources(struct plan_event *event, const struct perf_features *features)
{
    struct error err;
    event->offcpu.has_stacks = features->kernel_samples;
    if (event->offcpu.has_stacks && !use_tracepoints(event, &err))
        log_debug("%s: %s", event->name, err.text);
    if (offcpu_shortcoming(event))
        log_warning("%s: %s", event->name, offcpu_shortcoming(event));
}

const char *offcpu_shortcoming(const struct plan_event *event)
{
    if (!event->offcpu.has_stacks)
        return "times are exact, but only waits of some milliseconds get a stack, and the wait for "
               "a CPU after a wake-up counts as 'sleep'; run as root, or grant CAP_PERFMON";
    if (!event->offcpu.wakeup_id)
        return "without the scheduler's tracepoints, 'io' and the wait for a CPU after a wake-up "
               "count as 'sleep'; run as root, or mount tracefs and grant CAP_PERFMON and "
               "CAP_DAC_READ_SEARCH";
    return NULL;
}
