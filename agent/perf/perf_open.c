#include "agent/perf/perf_open.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "agent/perf/event_catalog.h"
#include "agent/perf/event_spec.h"
#include "agent/process/capabilities.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

int perf_open_in_group(const struct perf_event_attr *attr, int pid, int cpu, int leader_fd,
                       unsigned long flags)
{
    struct perf_event_attr copy = *attr; /* The kernel may write to the attributes. */
    return (int)syscall(SYS_perf_event_open, &copy, pid, cpu, leader_fd,
                        flags | PERF_FLAG_FD_CLOEXEC);
}

int perf_open(const struct perf_event_attr *attr, int pid, int cpu, unsigned long flags)
{
    return perf_open_in_group(attr, pid, cpu, -1, flags);
}

struct perf_event_attr perf_dummy_attr(void)
{
    struct perf_event_attr attr = {.size = sizeof attr, .type = PERF_TYPE_SOFTWARE};
    attr.config = PERF_COUNT_SW_DUMMY;
    attr.disabled = attr.exclude_kernel = attr.exclude_hv = attr.use_clockid = true;
    attr.clockid = CLOCK_MONOTONIC;
    return attr;
}

static bool can_open(struct perf_event_attr attr)
{
    attr.disabled = true;
    attr.exclude_callchain_kernel = attr.exclude_kernel;
    AUTO_CLOSE fd = perf_open(&attr, 0, -1, 0);
    return fd >= 0;
}

bool perf_probe(struct perf_features *features, struct error *err)
{
    struct perf_event_attr plain = perf_dummy_attr();
    if (!can_open(plain))
        return perf_explain_failure(NULL, TARGET_COMMAND, 0, err);
    struct perf_event_attr kernel = plain, symbols = plain, lost_counts = plain, deferred = plain;
    attr_set_flag(&deferred, ATTR_DEFER_OUTPUT, true);
    kernel.exclude_kernel = false;
    symbols.ksymbol = true;
    lost_counts.read_format = PERF_FORMAT_LOST;
    features->kernel_samples = can_open(kernel);
    features->kernel_symbols = can_open(symbols);
    features->lost_counts = can_open(lost_counts);
    features->deferred_chains = can_open(deferred);
    return true;
}

/* Returns the kernel's limit on the sampling rate, or 0 if it is unknown. The kernel lowers the
 * limit by itself when samples take too long, so the value is not cached. */
static long max_sample_hz(void)
{
    return procfs_kernel_setting("perf_event_max_sample_rate", 0);
}

uint64_t perf_unthrottled_hz(void)
{
    return (uint64_t)(max_sample_hz() ?: LONG_MAX) / 2;
}

/* Returns whether the event can be opened, and clears exclude_guest if that is what it takes. Some
 * PMUs require exclude_guest, and others reject it. */
static bool can_open_adjusting_guests(struct perf_event_attr *attr)
{
    if (can_open(*attr))
        return true;
    struct perf_event_attr with_guests = *attr;
    with_guests.exclude_guest = false;
    if (!can_open(with_guests))
        return false;
    *attr = with_guests;
    return true;
}

void perf_adapt_event(struct plan_event *event, const struct perf_features *features)
{
    struct perf_event_attr *attr = &event->attr;
    if (attr_has_flag(attr, ATTR_DEFER_CALLCHAIN) && !features->deferred_chains) {
        log_info("%s: this kernel cannot defer callchains, so they are walked at once",
                 event->name);
        attr_set_flag(attr, ATTR_DEFER_CALLCHAIN, false);
    }
    if (event_is_hardware(attr))
        while (!can_open_adjusting_guests(attr) && event->wants_most_precise &&
               attr->precise_ip > 0)
            attr->precise_ip--;
    else if (event->has_rate_budget && max_sample_hz() > 0)
        attr->sample_freq = MIN(attr->sample_freq, (uint64_t)max_sample_hz());
}

/* Returns whether the event would give no samples at all if kernel code were excluded. */
static bool needs_kernel(const struct perf_event_attr *attr)
{
    return attr->exclude_user || (attr->type == PERF_TYPE_TRACEPOINT && !attr->exclude_kernel) ||
           (attr->type == PERF_TYPE_SOFTWARE && (attr->config == PERF_COUNT_SW_CONTEXT_SWITCHES ||
                                                 attr->config == PERF_COUNT_SW_CPU_MIGRATIONS));
}

const struct plan_event *perf_exclude_kernel(struct plan *plan)
{
    const struct plan_event *unusable = NULL;
    ARRAY_EACH (event, plan->events) {
        if (!unusable && !event->is_offcpu && needs_kernel(&event->attr))
            unusable = event;
        event->attr.exclude_kernel = event->attr.exclude_hv = true;
    }
    return unusable;
}

static long paranoid_level(void)
{
    return procfs_kernel_setting("perf_event_paranoid", 2);
}

bool perf_needs_sys_admin(void)
{
    return paranoid_level() > 2;
}

static bool explain_denied_access(enum target_kind target, int pid, struct error *err)
{
    bool is_shared = target == TARGET_HOST || target == TARGET_CGROUP;
    long level = paranoid_level(), needed = is_shared ? 0 : 2;
    if (level > needed && !capability_exists(CAP_PERFMON))
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: kernel.perf_event_paranoid is %ld, and this kernel is "
                         "too old for CAP_PERFMON, so sampling needs root, CAP_SYS_ADMIN or "
                         "'sysctl kernel.perf_event_paranoid=%ld'",
                         level, needed);
    if (perf_needs_sys_admin())
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: kernel.perf_event_paranoid is %ld, so sampling needs "
                         "root or CAP_SYS_ADMIN; 'sysctl kernel.perf_event_paranoid=2' admits "
                         "CAP_PERFMON, and users for their own processes",
                         level);
    if (level > needed)
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: kernel.perf_event_paranoid is %ld, and sampling %s "
                         "needs root, CAP_PERFMON or 'sysctl kernel.perf_event_paranoid=%ld'%s",
                         level, is_shared ? "the host or a cgroup" : "your own processes", needed,
                         is_shared ? "; or name your own processes with -p or --" : "");
    if (target == TARGET_PROCESSES)
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: task %d is another user's, or is protected; sampling "
                         "it needs root, or CAP_PERFMON and CAP_SYS_PTRACE",
                         pid);
    return error_set(err, ERROR_SYSTEM,
                     "permission denied although kernel.perf_event_paranoid is %ld: a seccomp "
                     "filter or security module forbids perf_event_open; in a container, add "
                     "CAP_PERFMON, and if that is not enough, CAP_SYS_ADMIN or seccomp=unconfined",
                     level);
}

/* The kernel's error code does not say which hardware feature is missing. To find out, this
 * function removes the features one at a time until the event opens. */
static bool explain_missing_hardware(const struct plan_event *event, struct error *err)
{
    struct perf_event_attr attr = event->attr;
    bool wants_lbr = plan_event_has_lbr(event), wants_precision = attr.precise_ip > 0;
    if (wants_lbr && !event_is_hardware(&attr) && pmu_lbr_depth(PMU_SYSFS_DIR) > 0)
        return error_set(err, ERROR_SYSTEM,
                         "LBR call stacks come only with hardware events; use -e cycles, or "
                         "--call-graph dwarf or fp");
    attr.sample_type &= ~(uint64_t)PERF_SAMPLE_BRANCH_STACK;
    attr.branch_sample_type = 0;
    if (wants_lbr && can_open_adjusting_guests(&attr))
        return error_set(err, ERROR_SYSTEM,
                         "this processor or virtual machine has no LBR call stacks; use "
                         "--call-graph dwarf or fp");
    if (plan_event_has_taken_branches(event) && can_open_adjusting_guests(&attr))
        return error_set(
            err, ERROR_SYSTEM,
            "this processor or virtual machine cannot record branches; leave out branch_type");
    while (attr.precise_ip > 0) {
        attr.precise_ip--;
        if (can_open_adjusting_guests(&attr))
            return error_set(err, ERROR_SYSTEM,
                             "this processor or virtual machine has no %sprecise sampling (PEBS or "
                             "IBS) of this event; use the modifier P for the best that it has",
                             attr.precise_ip ? "such " : "");
    }
    return error_set(err, ERROR_SYSTEM,
                     "this processor or virtual machine has no such hardware counter to "
                     "sample%s%s; use -e cpu-clock%s",
                     wants_precision ? ", so no precise sampling (PEBS or IBS)" : "",
                     wants_lbr ? ", so no LBR call stacks" : "",
                     wants_lbr ? " with --call-graph dwarf or fp" : "");
}

static bool explain_cause(const struct plan_event *event, enum target_kind target, int pid,
                          struct error *err)
{
    if (errno == EACCES || errno == EPERM)
        return explain_denied_access(target, pid, err);
    if (errno == ENOSYS)
        return error_set(
            err, ERROR_SYSTEM,
            "this kernel lacks CONFIG_PERF_EVENTS, or a sandbox hides perf_event_open");
    if (errno == EMFILE)
        return error_set(err, ERROR_SYSTEM,
                         "too many open files: each thread takes one for every event and CPU; "
                         "raise 'ulimit -n', or use --cgroup");
    int cause = errno;
    long max_hz = max_sample_hz();
    if (event && event->attr.freq && max_hz && event->attr.sample_freq > (uint64_t)max_hz)
        return error_set(err, ERROR_SYSTEM,
                         "%llu Hz is above kernel.perf_event_max_sample_rate, which is %ld; lower "
                         "-F or raise that setting",
                         (unsigned long long)event->attr.sample_freq, max_hz);
    if (cause == EOVERFLOW)
        return error_set(err, ERROR_SYSTEM,
                         "that is more frames than kernel.perf_event_max_stack allows; ask for "
                         "fewer, or raise that setting");
    if (event && (event_is_hardware(&event->attr) || plan_event_has_lbr(event)) &&
        !can_open(event->attr))
        return explain_missing_hardware(event, err);
    if (target == TARGET_CGROUP && (cause == ENOENT || cause == EBADF))
        return error_set(err, ERROR_SYSTEM,
                         "the cgroup's hierarchy lacks the perf_event controller; name the cgroup "
                         "in the unified hierarchy, or where that controller is mounted");
    errno = cause;
    return error_errno(err, "the kernel rejects the event");
}

bool perf_explain_failure(const struct plan_event *event, enum target_kind target, int pid,
                          struct error *err)
{
    explain_cause(event, target, pid, err);
    return error_wrap(err, "cannot sample%s%s", event ? " " : "", event ? event->name : "");
}

char *perf_explain_user_only(const struct perf_features *features)
{
    if (!features->kernel_samples)
        return string_format("kernel.perf_event_paranoid is %ld; kernel frames need root, "
                             "CAP_PERFMON and CAP_SYSLOG, or a setting of 1",
                             paranoid_level());
    return string_format("/proc/kallsyms hides the kernel's addresses (kernel.kptr_restrict is "
                         "%ld); kernel frames need CAP_SYSLOG and a setting below 2",
                         procfs_kernel_setting("kptr_restrict", 0));
}

struct perf_event_attr offcpu_stacks_attr(const struct plan_event *event, uint64_t period)
{
    struct perf_event_attr attr = event->attr;
    attr.sample_type |= PERF_SAMPLE_IP;
    attr.sample_period = period;
    /* A context switch always happens in kernel code, so excluding the kernel would suppress every
     * sample. For offcpu:u, only the kernel's frames are left out. */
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

/* Makes offcpu use the sched_switch and sched_wakeup tracepoints. A failure changes nothing. */
static bool use_tracepoints(struct plan_event *event, struct error *err)
{
    struct plan_event traced = *event;
    struct offcpu_source *source = &traced.offcpu;
    __u64 wakeup_id;
    if (!tracepoint_find("sched", "sched_switch", &traced.attr.config, err) ||
        !tracepoint_find("sched", "sched_wakeup", &wakeup_id, err) ||
        !tracepoint_find_field("sched/sched_switch", "prev_state", &source->state, err) ||
        !tracepoint_find_field("sched/sched_switch", "prev_pid", &source->tid, err) ||
        !tracepoint_find_field("sched/sched_wakeup", "pid", &source->woken_tid, err))
        return false;
    source->wakeup_id = wakeup_id;
    struct perf_event_attr wakeups = offcpu_wakeups_attr(&traced);
    AUTO_CLOSE fd = perf_open(&wakeups, -1, sched_getcpu(), 0);
    if (fd < 0)
        return error_errno(err, "opening sched:sched_wakeup");
    traced.attr.type = PERF_TYPE_TRACEPOINT;
    traced.attr.sample_type |= PERF_SAMPLE_RAW;
    *event = traced;
    return true;
}

void offcpu_choose_sources(struct plan_event *event, const struct perf_features *features)
{
    struct error err;
    event->offcpu.has_stacks = features->kernel_samples;
    if (event->offcpu.has_stacks && !use_tracepoints(event, &err))
        log_debug("%s: %s", event->name, err.text);
    if (offcpu_limitation(event))
        log_warning("%s: %s", event->name, offcpu_limitation(event));
}

const char *offcpu_limitation(const struct plan_event *event)
{
    if (!event->offcpu.has_stacks)
        return "times are exact, but only waits of some milliseconds get a stack, and the wait for "
               "a CPU after a wake-up counts as 'sleep'; run as root, or grant CAP_PERFMON";
    if (!event->offcpu.wakeup_id)
        return "without the scheduler's tracepoints, 'io' and the wait for a CPU after a wake-up "
               "count as 'sleep'; mount tracefs, or give a container the host's "
               "/sys/kernel/tracing, and run as root or grant CAP_PERFMON and CAP_DAC_READ_SEARCH";
    return NULL;
}
