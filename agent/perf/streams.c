#include "agent/perf/streams.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "agent/perf/event_spec.h"
#include "agent/perf/offcpu_sources.h"
#include "agent/perf/pmu.h"
#include "agent/perf/switch_budget.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

#define ALL_RINGS_BYTES (256 * MIB)
#define SAMPLE_RING_MAX_BYTES (16 * MIB)
#define SAMPLE_RING_MIN_BYTES (64 * KIB)
#define METADATA_RING_BYTES (256 * KIB)
#define SWITCH_RING_BYTES (4 * MIB)
#define SMALLEST_RING_BYTES (16 * KIB)

enum {
    RECORD_BYTES_BESIDE_STACK = 512, /* Typical: registers and a kernel chain. */
    WANTED_RECORDS = 16,
    FEWEST_RECORDS = 8,
    LOW_HZ = 128,
    GUESSED_HZ = 2000, /* For an event whose rate only the workload knows. */
    ATTACH_ATTEMPTS = 5,
};

/* A record takes the full size of its stack copy, however little of that is filled. */
static size_t typical_record_bytes(const struct perf_event_attr *attr)
{
    return MIN(attr->sample_stack_user + RECORD_BYTES_BESIDE_STACK, 64 * KIB);
}

/* A quarter of a second, in case the sampler is kept waiting. At low rates a wake-up costs more
 * than the samples that it finds, so there is as much again for them to gather in. */
size_t stream_ring_bytes(const struct perf_event_attr *attr, size_t budget_bytes)
{
    uint64_t hz = attr->freq             ? attr->sample_freq
                  : event_is_clock(attr) ? NS_PER_S / attr->sample_period
                                         : GUESSED_HZ;
    size_t records = hz <= LOW_HZ ? hz / 2 : hz / 4;
    size_t wanted = MAX(records, WANTED_RECORDS) * typical_record_bytes(attr);
    size_t size = SMALLEST_RING_BYTES;
    while (size < MAX(wanted, SAMPLE_RING_MIN_BYTES) && 2 * size <= budget_bytes)
        size *= 2;
    return size;
}

size_t stream_wake_bytes(const struct perf_event_attr *attr, size_t ring_bytes)
{
    if (attr->mmap) /* A new file must be opened before its process is gone. */
        return 1;
    bool is_roomy = attr->freq && attr->sample_freq <= LOW_HZ &&
                    ring_bytes >= stream_ring_bytes(attr, SAMPLE_RING_MAX_BYTES);
    return is_roomy ? ring_bytes / 2 : ring_bytes / 4;
}

static void close_events(struct streams *streams)
{
    ARRAY_EACH (stream, streams->all) {
        ARRAY_EACH (writer, stream->writers)
            file_close(&writer->fd);
        ARRAY_FREE(stream->writers);
    }
}

static void unmap_rings(struct streams *streams)
{
    ARRAY_EACH (stream, streams->all) {
        ARRAY_EACH (ring, stream->rings)
            ring_deinit(ring);
        ARRAY_FREE(stream->rings);
    }
}

void streams_deinit(struct streams *streams)
{
    close_events(streams);
    unmap_rings(streams);
    ARRAY_FREE(streams->all);
    cpu_watch_deinit(&streams->cpu_watch);
}

static bool follows_tasks(const struct target *target)
{
    return target->kind == TARGET_PROCESSES || target->kind == TARGET_COMMAND;
}

/* Leaves the list empty unless the event's PMU serves only some CPUs. */
static void list_pmu_cpus(const struct stream *stream, struct cpus *cpus)
{
    AUTO_FREE char *text = pmu_read_cpus(PMU_SYSFS_DIR, &stream->attr);
    cpus_parse(text, cpus);
}

/* The stream's ring on that CPU, mapped if need be, or NULL with errno set. */
static struct ring *require_ring(struct stream *stream, int cpu)
{
    ARRAY_EACH (ring, stream->rings)
        if (ring->cpu == cpu)
            return ring;
    struct ring ring;
    if (!ring_init(&ring, cpu, stream->ring_bytes,
                   stream_wake_bytes(&stream->attr, stream->ring_bytes)))
        return NULL;
    ARRAY_PUSH(stream->rings, ring);
    return &stream->rings.items[stream->rings.count - 1];
}

static bool map_stream(struct stream *stream, const struct cpus *cpus, size_t budget_bytes)
{
    SCOPED(cpus) pmu_cpus = {0};
    list_pmu_cpus(stream, &pmu_cpus);
    if (pmu_cpus.list.count > 0)
        cpus = &pmu_cpus;
    size_t size = stream->kind == STREAM_SWITCHES ? MIN(SWITCH_RING_BYTES, budget_bytes / 2)
                  : stream->event                 ? stream_ring_bytes(&stream->attr, budget_bytes)
                                                  : MIN(METADATA_RING_BYTES, budget_bytes / 2);
    stream->ring_bytes = MAX(size, (size_t)getpagesize());
    ARRAY_EACH (cpu, cpus->list)
        if (!require_ring(stream, *cpu))
            return false;
    return true;
}

static struct stream *host_of(struct streams *streams, struct stream *stream)
{
    return stream->is_guest ? &streams->all.items[stream->host_index] : stream;
}

static bool map_all(struct streams *streams, const struct cpus *cpus, size_t budget_bytes)
{
    ARRAY_EACH (stream, streams->all)
        if (!stream->is_guest && !map_stream(stream, cpus, budget_bytes))
            return false;
    return true;
}

static void fit_stack_copy(struct stream *stream, bool hit_lock_limit)
{
    size_t record_bytes = stream->rings.count ? stream->rings.items[0].size / FEWEST_RECORDS : 0;
    if (record_bytes >= typical_record_bytes(&stream->attr))
        return;
    stream->attr.sample_stack_user = (uint32_t)(record_bytes - RECORD_BYTES_BESIDE_STACK);
    if (stream->is_exact_twin)
        return;
    log_warning("%s: copying only %u bytes of each stack, so deep ones will be truncated; %s",
                stream->event->name, stream->attr.sample_stack_user,
                hit_lock_limit ? "raise 'ulimit -l' or kernel.perf_event_mlock_kb, or grant "
                                 "CAP_IPC_LOCK"
                               : "sample fewer events with --call-graph dwarf");
}

/* The limit on locked memory depends on what else the user runs, so it is found by trying. */
static bool map_rings(struct streams *streams, struct error *err)
{
    /* A task's event can wait for an offline CPU, and one added later would miss its children. */
    SCOPED(cpus) cpus = {0};
    if (follows_tasks(streams->target))
        cpus_list_present(&cpus);
    else
        cpu_watch_poll(&streams->cpu_watch, &cpus);
    size_t budget_bytes = SAMPLE_RING_MAX_BYTES, large_rings = 0;
    ARRAY_EACH (stream, streams->all)
        large_rings += stream->event && !stream->is_guest ? cpus.list.count : 0;
    while (budget_bytes > SAMPLE_RING_MIN_BYTES && budget_bytes * large_rings > ALL_RINGS_BYTES)
        budget_bytes /= 2;

    bool hit_lock_limit = false;
    for (; !map_all(streams, &cpus, budget_bytes); budget_bytes /= 2) {
        if (errno != EPERM && errno != ENOMEM)
            return perf_explain_refusal(NULL, TARGET_COMMAND, 0, err);
        if (budget_bytes == SMALLEST_RING_BYTES)
            return error_set(err, ERROR_SYSTEM,
                             "cannot lock memory for the sample buffers; raise 'ulimit -l' or "
                             "kernel.perf_event_mlock_kb, or grant CAP_IPC_LOCK");
        hit_lock_limit = true;
        unmap_rings(streams);
    }
    ARRAY_EACH (stream, streams->all)
        if (stream->is_guest)
            stream->attr.sample_stack_user = host_of(streams, stream)->attr.sample_stack_user;
        else if (stream->event && stream->attr.sample_stack_user)
            fit_stack_copy(stream, hit_lock_limit);
    return true;
}

/* pid is -1 for the host, and a descriptor for a cgroup. A thread that has gone is no failure,
 * and nor are the wake-ups of an offline CPU. */
static bool add_writer(struct stream *stream, const struct ring *ring, enum target_kind kind,
                       int pid, struct error *err)
{
    if (stream_ignores_target(stream)) {
        kind = TARGET_HOST;
        pid = -1;
    }
    unsigned long flags = kind == TARGET_CGROUP ? PERF_FLAG_PID_CGROUP : 0;
    int fd = perf_open(&stream->attr, pid, ring->cpu, flags);
    if (fd < 0)
        return errno == ESRCH || (errno == ENODEV && stream_ignores_target(stream)) ||
               perf_explain_refusal(stream->event, kind, pid, err);
    ARRAY_PUSH(stream->writers, (struct stream_writer){fd, ring->cpu});
    if (ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, ring->fd) != 0)
        return error_errno(err, "connecting an event to its buffer on CPU %d", ring->cpu);
    if (stream->is_enabled)
        ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    return true;
}

static bool attach(struct streams *streams, enum target_kind kind, int pid, struct error *err)
{
    ARRAY_EACH (stream, streams->all) {
        if (stream_ignores_target(stream) && stream->writers.count > 0)
            continue;
        ARRAY_EACH (ring, host_of(streams, stream)->rings)
            if (!add_writer(stream, ring, kind, pid, err))
                return false;
    }
    return true;
}

/* Leaves fd alone for the host. */
static bool open_cgroup(const struct target *target, int *fd, struct error *err)
{
    if (target->kind != TARGET_CGROUP)
        return true;
    *fd = open(target->cgroup_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *fd >= 0 || error_errno(err, "opening %s", target->cgroup_dir);
}

static void list_threads(const struct target *target, struct pids *tids)
{
    for (size_t i = 0; i < target->pids.list.count; i++)
        procfs_list_threads(target->pids.list.items[i], tids);
}

static bool has_other_threads(const struct target *target, const struct pids *known)
{
    SCOPED(pids) current = {0};
    list_threads(target, &current);
    ARRAY_EACH (tid, current.list)
        if (!pids_contain(known, *tid))
            return true;
    return false;
}

/* A new thread inherits its creator's events. For one born while we attach there is no telling
 * whether it did, and attaching it too could count it twice, so we start over instead. A process
 * that keeps us from ever finishing is making short-lived threads, and can spare a few. */
static bool attach_threads(struct streams *streams, const struct target *target, struct error *err)
{
    for (int attempt = 1;; attempt++) {
        SCOPED(pids) tids = {0};
        list_threads(target, &tids);
        ARRAY_EACH (tid, tids.list)
            if (!attach(streams, target->kind, (int)*tid, err))
                return false;
        if (attempt == ATTACH_ATTEMPTS || !has_other_threads(target, &tids))
            return true;
        close_events(streams);
    }
}

static struct perf_event_attr metadata_attr(const struct perf_features *features)
{
    struct perf_event_attr attr = perf_dummy_attr();
    attr.sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
    attr.sample_id_all = true;
    attr.mmap = attr.mmap2 = attr.comm = attr.comm_exec = attr.task = true;
    attr.build_id = attr.ksymbol = features->build_ids; /* ksymbol is the older of the two. */
    return attr;
}

/* An event on a whole CPU gets side-band records only if it asks for one of the older kinds. */
static struct perf_event_attr deferred_chains_attr(void)
{
    struct perf_event_attr attr = perf_dummy_attr();
    attr.sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
    attr.sample_id_all = attr.task = true;
    attr_set_flag(&attr, ATTR_DEFER_OUTPUT, true);
    return attr;
}

static void add_exact_twin(struct streams *streams, struct stream twin)
{
    twin.is_exact_twin = true;
    twin.attr.freq = false;
    twin.attr.sample_period = 1;
    twin.attr.sample_type &= ~(uint64_t)PERF_SAMPLE_PERIOD;
    ARRAY_PUSH(streams->all, twin);
}

static void add_guest(struct streams *streams, size_t host_index, enum stream_kind kind,
                      struct perf_event_attr attr)
{
    struct stream host = streams->all.items[host_index];
    ARRAY_PUSH(streams->all,
               (struct stream){host.event, attr, kind, .is_guest = true,
                               .is_standby = kind == STREAM_SWITCH_STACKS, .host_index = host_index,
                               .event_index = host.event_index});
}

/* Recasts the event's own stream, and adds the others. */
static void add_offcpu_streams(struct streams *streams, uint32_t index,
                               const struct perf_features *features, struct plan_event *event)
{
    offcpu_settle_sources(event, features);
    struct stream switches = {event, offcpu_switches_attr(), STREAM_SWITCHES, .event_index = index};
    if (!event->offcpu.has_stacks) {
        streams->all.items[index] = switches;
        return;
    }
    streams->all.items[index].kind = STREAM_SWITCH_STACKS;
    streams->all.items[index].attr = offcpu_stacks_attr(event, event->attr.sample_period);
    for (size_t step = 1; event->offcpu.budget_hz && step < SWITCH_BUDGET_STEPS; step++)
        add_guest(streams, index, STREAM_SWITCH_STACKS,
                  offcpu_stacks_attr(event, switch_budget_periods[step]));
    ARRAY_PUSH(streams->all, switches);
    if (event->offcpu.wakeup_id)
        add_guest(streams, streams->all.count - 1, STREAM_WAKEUPS, offcpu_wakeups_attr(event));
}

void streams_raise_limits(void)
{
    file_raise_limit();
    struct rlimit locked;
    if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0) {
        locked.rlim_cur = locked.rlim_max;
        setrlimit(RLIMIT_MEMLOCK, &locked);
    }
}

bool streams_open(struct streams *streams, struct plan *plan, const struct target *target,
                  const struct perf_features *features, struct error *err)
{
    ARRAY_EACH (event, plan->events) {
        perf_settle_event(event, features);
        ARRAY_PUSH(streams->all,
                   (struct stream){event, event->attr,
                                   .event_index = (uint32_t)(event - plan->events.items)});
    }
    for (uint32_t i = 0; i < plan->events.count; i++)
        if (plan->events.items[i].is_offcpu)
            add_offcpu_streams(streams, i, features, &plan->events.items[i]);
        else if (plan->events.items[i].has_rate_budget)
            add_exact_twin(streams, streams->all.items[i]);
    if (plan_defers_chains(plan))
        ARRAY_PUSH(streams->all, (struct stream){NULL, deferred_chains_attr()});
    ARRAY_PUSH(streams->all, (struct stream){NULL, metadata_attr(features)});
    streams->target = target;
    ARRAY_EACH (stream, streams->all) {
        stream->attr.disabled = stream->attr.use_clockid = true;
        stream->attr.clockid = CLOCK_MONOTONIC;
        /* Recent kernels ask for privilege unless the chain leaves the kernel out too. */
        stream->attr.exclude_callchain_kernel |= stream->attr.exclude_kernel;
        stream->attr.inherit = follows_tasks(target) && !stream_ignores_target(stream);
        stream->attr.enable_on_exec =
            target->kind == TARGET_COMMAND && stream->attr.inherit && !stream->is_standby;
        stream->attr.read_format = features->lost_counts ? PERF_FORMAT_LOST : 0;
    }

    if (!map_rings(streams, err))
        return false;
    if (follows_tasks(target))
        return attach_threads(streams, target, err);
    AUTO_CLOSE cgroup_fd = -1;
    return open_cgroup(target, &cgroup_fd, err) && attach(streams, target->kind, cgroup_fd, err);
}

static uint64_t read_lost(const struct stream_writer *writer)
{
    struct {
        uint64_t value, lost;
    } counts;
    return read(writer->fd, &counts, sizeof counts) == sizeof counts ? counts.lost : 0;
}

static void remove_writer(struct stream *stream, int cpu)
{
    ARRAY_EACH (writer, stream->writers) {
        if (writer->cpu == cpu) {
            stream->closed_lost += read_lost(writer);
            file_close(&writer->fd);
            *writer = stream->writers.items[--stream->writers.count];
            return;
        }
    }
}

/* The kernel ends a CPU's events for good when it goes offline, but its rings can be used again. */
static bool attach_cpu(struct streams *streams, int cpu, struct error *err)
{
    AUTO_CLOSE cgroup_fd = -1;
    if (!open_cgroup(streams->target, &cgroup_fd, err))
        return false;
    ARRAY_EACH (stream, streams->all) {
        remove_writer(stream, cpu);
        SCOPED(cpus) pmu_cpus = {0};
        list_pmu_cpus(stream, &pmu_cpus);
        if (pmu_cpus.list.count > 0 && !cpus_contain(&pmu_cpus, cpu))
            continue;
        const struct ring *ring = require_ring(host_of(streams, stream), cpu);
        if (!ring)
            return error_errno(err, "locking a buffer, which may need CAP_IPC_LOCK");
        if (!add_writer(stream, ring, streams->target->kind, cgroup_fd, err))
            return false;
    }
    return true;
}

bool streams_follow_cpus(struct streams *streams)
{
    SCOPED(cpus) arrivals = {0};
    if (!follows_tasks(streams->target))
        cpu_watch_poll(&streams->cpu_watch, &arrivals);
    bool has_failed = false;
    ARRAY_EACH (cpu, arrivals.list) {
        struct error err;
        if (attach_cpu(streams, *cpu, &err)) {
            log_info("CPU %d came online, and is sampled", *cpu);
            continue;
        }
        if (!streams->has_complained)
            log_warning("CPU %d came online: %s; trying again", *cpu, err.text);
        cpu_watch_forget(&streams->cpu_watch, *cpu);
        has_failed = true;
    }
    streams->has_complained = has_failed;
    return arrivals.list.count > 0;
}

void stream_set_enabled(struct stream *stream, bool is_enabled)
{
    stream->is_enabled = is_enabled;
    ARRAY_EACH (writer, stream->writers)
        ioctl(writer->fd, is_enabled ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_DISABLE, 0);
}

uint64_t stream_read_lost(const struct stream *stream)
{
    uint64_t total = stream->closed_lost;
    ARRAY_EACH (writer, stream->writers)
        total += read_lost(writer);
    return total;
}
