#include "agent/live/perf_open.h"

#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shared/files.h"

int perf_open(const struct perf_event_attr *attr, int pid, int cpu, unsigned long flags)
{
    struct perf_event_attr copy = *attr; /* The kernel may write to it. */
    return (int)syscall(SYS_perf_event_open, &copy, pid, cpu, -1, flags | PERF_FLAG_FD_CLOEXEC);
}

struct perf_event_attr perf_dummy_attr(void)
{
    return (struct perf_event_attr){
        .size = sizeof(struct perf_event_attr),
        .type = PERF_TYPE_SOFTWARE,
        .config = PERF_COUNT_SW_DUMMY,
        .disabled = true,
        .exclude_kernel = true,
        .exclude_hv = true,
        .use_clockid = true,
        .clockid = CLOCK_MONOTONIC,
    };
}

static bool is_accepted(const struct perf_event_attr *attr)
{
    AUTO_CLOSE fd = perf_open(attr, 0, -1, 0);
    return fd >= 0;
}

bool perf_probe(struct perf_features *features, struct error *err)
{
    struct perf_event_attr plain = perf_dummy_attr();
    if (!is_accepted(&plain))
        return perf_explain_refusal(NULL, TARGET_COMMAND, 0, err);
    struct perf_event_attr kernel = plain, build_ids = plain, lost_counts = plain;
    kernel.exclude_kernel = false;
    build_ids.mmap = build_ids.mmap2 = build_ids.build_id = true;
    lost_counts.read_format = PERF_FORMAT_LOST;
    *features = (struct perf_features){is_accepted(&kernel), is_accepted(&build_ids),
                                       is_accepted(&lost_counts)};
    return true;
}

static long paranoia(void)
{
    return procfs_kernel_setting("perf_event_paranoid", 2);
}

static bool explain_denial(enum target_kind target, int pid, struct error *err)
{
    bool is_shared = target == TARGET_HOST || target == TARGET_CGROUP;
    long needed = is_shared ? 0 : 2;
    if (paranoia() > needed)
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: kernel.perf_event_paranoid is %ld, and sampling %s "
                         "needs root, CAP_PERFMON or 'sysctl kernel.perf_event_paranoid=%ld'%s",
                         paranoia(), is_shared ? "the host or a cgroup" : "your own processes",
                         needed, is_shared ? "; or name your own processes with -p or --" : "");
    if (target == TARGET_PROCESSES)
        return error_set(err, ERROR_SYSTEM,
                         "permission denied: task %d is another user's, or is protected; sampling "
                         "it needs root, or CAP_PERFMON and CAP_SYS_PTRACE",
                         pid);
    return error_set(err, ERROR_SYSTEM,
                     "permission denied although kernel.perf_event_paranoid is %ld: a seccomp "
                     "filter or security module forbids perf_event_open; in a container, add "
                     "CAP_PERFMON",
                     paranoia());
}

static bool explain_unsupported(const struct profile_event *event, enum target_kind target,
                                struct error *err)
{
    int cause = errno;
    long max_hz = procfs_kernel_setting("perf_event_max_sample_rate", 0);
    if (event && event->attr.freq && max_hz && event->attr.sample_freq > (uint64_t)max_hz)
        return error_set(err, ERROR_SYSTEM,
                         "%llu Hz is above kernel.perf_event_max_sample_rate, which is %ld; lower "
                         "-F or raise that setting",
                         (unsigned long long)event->attr.sample_freq, max_hz);
    if (event && event->attr.type == PERF_TYPE_HARDWARE)
        return error_set(err, ERROR_SYSTEM,
                         "this processor or virtual machine has no such hardware counter to "
                         "sample; use -e cpu-clock");
    if (target == TARGET_CGROUP && (cause == ENOENT || cause == EBADF))
        return error_set(err, ERROR_SYSTEM,
                         "the cgroup's hierarchy lacks the perf_event controller; name the cgroup "
                         "in the unified hierarchy, or where that controller is mounted");
    errno = cause;
    return error_errno(err, "the kernel rejects the event");
}

bool perf_explain_refusal(const struct profile_event *event, enum target_kind target, int pid,
                          struct error *err)
{
    if (errno == EACCES || errno == EPERM)
        explain_denial(target, pid, err);
    else if (errno == ENOSYS)
        error_set(err, ERROR_SYSTEM,
                  "this kernel lacks CONFIG_PERF_EVENTS, or a sandbox hides perf_event_open");
    else if (errno == EMFILE)
        error_set(err, ERROR_SYSTEM,
                  "too many open files: each thread takes one for every event and CPU; raise "
                  "'ulimit -n', or use --cgroup");
    else
        explain_unsupported(event, target, err);
    return error_wrap(err, "cannot sample%s%s", event ? " " : "", event ? event->name : "");
}

char *perf_explain_user_only(const struct perf_features *features)
{
    if (!features->kernel_samples)
        return string_format("kernel.perf_event_paranoid is %ld; kernel frames need root, "
                             "CAP_PERFMON and CAP_SYSLOG, or a setting of 1",
                             paranoia());
    return string_format("/proc/kallsyms hides the kernel's addresses (kernel.kptr_restrict is "
                         "%ld); kernel frames need CAP_SYSLOG and a setting below 2",
                         procfs_kernel_setting("kptr_restrict", 0));
}
