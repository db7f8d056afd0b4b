/* streams_open lists the streams that the plan needs, maps their rings, and then opens the events
 * and redirects each into the ring of its CPU. */
#include "agent/perf/streams.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "agent/perf/budgets.h"
#include "agent/perf/event_catalog.h"
#include "agent/perf/event_spec.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

#define ALL_RINGS_BYTES (256 * MIB)
#define SAMPLE_RING_MAX_BYTES (16 * MIB)
#define SAMPLE_RING_MIN_BYTES (64 * KIB)
#define METADATA_RING_BYTES (256 * KIB)
#define SWITCH_RING_BYTES (4 * MIB)
#define SMALLEST_RING_BYTES (16 * KIB)
#define RECORD_BYTES_WITHOUT_STACK 512 /* The typical size of registers and a kernel callchain. */
#define WANTED_RECORDS 16
#define FEWEST_RECORDS 8
#define LOW_HZ 128
#define GUESSED_HZ 2000 /* The rate assumed for an event with a fixed period. */
#define ATTACH_ATTEMPTS 5
/* Whoever asks for a low rate wants a low cost, so a fine stream is at most this much faster. */
#define MAX_FINE_FACTOR 64
#define FINE_RING_SPAN_NS (50 * NS_PER_MS)
#define MIN_BOOST_RING_SPAN_NS (25 * NS_PER_MS)
/* Each inherited boost stream is this many times slower than the last, down to the lowest rate. */
#define BOOST_STEP_FACTOR 4
#define LOWEST_BOOST_STEP_HZ 250

/* They are not round, so that they do not keep step with a program's timers. */
static const uint64_t fine_periods_ns[FINE_STREAMS] = {3989000, 997000, 241000};

/* A sample occupies the full size of its stack copy in the ring, even if the stack is shorter. */
static size_t typical_record_bytes(const struct perf_event_attr *attr)
{
    return MIN(attr->sample_stack_user + RECORD_BYTES_WITHOUT_STACK, 64 * KIB);
}

/* A ring holds a quarter of a second of samples, in case the sampler has to wait for a CPU. At low
 * rates, waking the sampler costs more than processing the samples, so the ring is twice as large
 * and the sampler is woken less often. */
size_t stream_ring_bytes(const struct perf_event_attr *attr, size_t budget_bytes)
{
    uint64_t hz = GUESSED_HZ;
    if (attr->freq)
        hz = attr->sample_freq;
    else if (event_is_clock(attr))
        hz = NS_PER_S / attr->sample_period;
    size_t records = hz <= LOW_HZ ? hz / 2 : hz / 4;
    size_t wanted = MAX(records, WANTED_RECORDS) * typical_record_bytes(attr);
    size_t size = SMALLEST_RING_BYTES;
    while (size < MAX(wanted, SAMPLE_RING_MIN_BYTES) && 2 * size <= budget_bytes)
        size *= 2;
    return size;
}

size_t stream_wake_bytes(const struct perf_event_attr *attr, size_t ring_bytes)
{
    /* Every mapping record wakes the sampler, which must open the file before its process exits. */
    if (attr->mmap)
        return 1;
    bool has_double_size = attr->freq && attr->sample_freq <= LOW_HZ &&
                           ring_bytes >= stream_ring_bytes(attr, SAMPLE_RING_MAX_BYTES);
    return has_double_size ? ring_bytes / 2 : ring_bytes / 4;
}

static void close_writer(struct stream_writer *writer)
{
    file_close(&writer->walker_fd);
    file_close(&writer->fd);
}

static void close_writers(struct stream *stream)
{
    ARRAY_EACH (writer, stream->writers)
        close_writer(writer);
    ARRAY_FREE(stream->writers);
}

static void close_events(struct streams *streams)
{
    ARRAY_EACH (stream, streams->all)
        close_writers(stream);
}

static void unmap_stream(struct stream *stream)
{
    ARRAY_EACH (ring, stream->rings)
        ring_deinit(ring);
    ARRAY_FREE(stream->rings);
}

static void unmap_rings(struct streams *streams)
{
    ARRAY_EACH (stream, streams->all)
        unmap_stream(stream);
}

void streams_deinit(struct streams *streams)
{
    close_events(streams);
    unmap_rings(streams);
    ARRAY_FREE(streams->all);
    map_deinit(&streams->cpu_generations);
}

/* Lists the CPUs that the event's PMU serves. The list stays empty if it serves all CPUs. */
static void list_pmu_cpus(const struct stream *stream, struct cpus *cpus)
{
    AUTO_FREE char *text = pmu_read_cpus(PMU_SYSFS_DIR, &stream->attr);
    cpus_parse(text, cpus);
}

/* Returns the stream's ring on a CPU, and maps it if necessary. On failure, errno is set. */
static struct ring *get_or_map_ring(struct stream *stream, int cpu)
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

static bool map_streams(struct streams *streams, const struct cpus *cpus, size_t budget_bytes)
{
    ARRAY_EACH (stream, streams->all) {
        if (stream->shares_rings)
            continue;
        size_t size = MIN(METADATA_RING_BYTES, budget_bytes / 2);
        if (stream->kind == STREAM_SWITCHES)
            size = MIN(SWITCH_RING_BYTES, budget_bytes / 2);
        else if (stream->event)
            size = stream_ring_bytes(&stream->attr, budget_bytes);
        stream->ring_bytes = MAX(size, (size_t)getpagesize());
        SCOPED(cpus) pmu_cpus = {0};
        list_pmu_cpus(stream, &pmu_cpus);
        ARRAY_EACH (cpu, (pmu_cpus.list.count > 0 ? &pmu_cpus : cpus)->list)
            if (!get_or_map_ring(stream, *cpu))
                return false;
    }
    return true;
}

static struct stream *ring_owner(struct streams *streams, struct stream *stream)
{
    return stream->shares_rings ? &streams->all.items[stream->owner_index] : stream;
}

/* Shrinks the stream's stack copy if its rings would hold fewer than FEWEST_RECORDS samples. */
static void fit_stack_copy(struct stream *stream, bool hit_lock_limit)
{
    size_t record_bytes = stream->rings.count ? stream->rings.items[0].size / FEWEST_RECORDS : 0;
    if (record_bytes >= typical_record_bytes(&stream->attr))
        return;
    stream->attr.sample_stack_user = (uint32_t)(record_bytes - RECORD_BYTES_WITHOUT_STACK);
    if (stream->is_exact)
        return;
    log_warning("%s: copying only %u bytes of each stack, so deep ones will be truncated; %s",
                stream->event->name, stream->attr.sample_stack_user,
                hit_lock_limit ? "raise 'ulimit -l' or kernel.perf_event_mlock_kb, or grant "
                                 "CAP_IPC_LOCK"
                               : "sample fewer events with --call-graph dwarf");
}

/* Maps all the rings, halving their size until the kernel accepts them. The locked memory that is
 * available depends on the user's other processes, so it cannot be computed in advance. */
static bool map_rings(struct streams *streams, struct error *err)
{
    /* Events on tasks are opened on offline CPUs too. The kernel allows that, and an event that we
     * added later would not be inherited by the children that the task has started by then. */
    SCOPED(cpus) cpus = {0};
    if (target_follows_tasks(streams->target))
        cpus_list("present", &cpus);
    else
        cpus_list_new(&streams->cpu_generations, &cpus);
    size_t budget_bytes = SAMPLE_RING_MAX_BYTES, large_rings = 0;
    ARRAY_EACH (stream, streams->all)
        large_rings += stream->event && !stream->shares_rings ? cpus.list.count : 0;
    while (budget_bytes > SAMPLE_RING_MIN_BYTES && budget_bytes * large_rings > ALL_RINGS_BYTES)
        budget_bytes /= 2;

    bool hit_lock_limit = false;
    for (; !map_streams(streams, &cpus, budget_bytes); budget_bytes /= 2) {
        if (errno != EPERM && errno != ENOMEM)
            return perf_explain_failure(NULL, TARGET_COMMAND, 0, err);
        if (budget_bytes == SMALLEST_RING_BYTES)
            return error_set(err, ERROR_SYSTEM,
                             "cannot lock memory for the sample buffers; raise 'ulimit -l' or "
                             "kernel.perf_event_mlock_kb, or grant CAP_IPC_LOCK");
        hit_lock_limit = true;
        unmap_rings(streams);
    }
    ARRAY_EACH (stream, streams->all)
        if (stream->shares_rings)
            stream->attr.sample_stack_user = ring_owner(streams, stream)->attr.sample_stack_user;
        else if (stream->event && stream->attr.sample_stack_user)
            fit_stack_copy(stream, hit_lock_limit);
    return true;
}

/* Has the walker run at each of the writer's samples. Returns false with errno set.
 *
 * A program on a tracepoint would run at every hit on the host, and not only at our samples. So the
 * walks for off-CPU stacks come from a software event that counts the same context switches. It is
 * in the tracepoint's group, which keeps the two counts in step. Other tracepoints get no walks. */
static bool attach_walker(const struct stream *stream, struct stream_writer *writer, int program_fd,
                          int pid, unsigned long flags)
{
    bool is_tracepoint = stream->attr.type == PERF_TYPE_TRACEPOINT;
    if (!stream->event ||
        (stream->kind == STREAM_PLAIN ? is_tracepoint : stream->kind != STREAM_SWITCH_STACKS))
        return true;
    if (!is_tracepoint)
        return ioctl(writer->fd, PERF_EVENT_IOC_SET_BPF, program_fd) == 0;
    struct perf_event_attr attr = {.size = sizeof attr,
                                   .type = PERF_TYPE_SOFTWARE,
                                   .config = PERF_COUNT_SW_CONTEXT_SWITCHES,
                                   .sample_period = stream->attr.sample_period,
                                   .inherit = stream->attr.inherit,
                                   .use_clockid = true,
                                   .clockid = stream->attr.clockid};
    writer->walker_fd = perf_open_in_group(&attr, pid, writer->cpu, writer->fd, flags);
    return writer->walker_fd >= 0 &&
           ioctl(writer->walker_fd, PERF_EVENT_IOC_SET_BPF, program_fd) == 0;
}

/* Opens the stream's event on the ring's CPU. pid is a thread id, a cgroup's descriptor, or -1 for
 * the whole host. It is not an error if the thread has exited, or if wake-ups or a boost stream
 * cannot be opened because the CPU is offline. */
static bool add_writer(const struct streams *streams, struct stream *stream,
                       const struct ring *ring, enum target_kind kind, int pid, struct error *err)
{
    if (stream_ignores_target(stream)) {
        kind = TARGET_HOST;
        pid = -1;
    }
    unsigned long flags = kind == TARGET_CGROUP ? PERF_FLAG_PID_CGROUP : 0;
    int fd = perf_open(&stream->attr, pid, ring->cpu, flags);
    bool may_be_offline = stream_ignores_target(stream) || stream->is_boost;
    if (fd < 0 && (errno == ESRCH || (errno == ENODEV && may_be_offline)))
        return true;
    if (fd < 0)
        return perf_explain_failure(stream->event, kind, pid, err);
    struct stream_writer writer = {fd, ring->cpu, .walker_fd = -1};
    if (streams->walker_fd >= 0 &&
        !attach_walker(stream, &writer, streams->walker_fd, pid, flags) && errno != ESRCH &&
        !stream->lacks_walker) {
        log_warning(
            "%s: the kernel refuses the BPF program (%s), so interpreters show only native frames",
            stream->event->name, strerror(errno));
        stream->lacks_walker = true;
    }
    ARRAY_PUSH(stream->writers, writer);
    if (!stream->lacks_output && ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, ring->fd) != 0)
        return error_errno(err, "connecting an event to its buffer on CPU %d", ring->cpu);
    if (stream->is_enabled)
        ioctl(fd, PERF_EVENT_IOC_ENABLE, 0);
    return true;
}

/* Returns whether the stream's events are closed until a boost needs them. That is not possible for
 * inherited ones, which reach the target's descendants only if they were open before those began.
 */
static bool opens_on_demand(const struct stream *stream)
{
    return stream->is_boost && !stream->attr.inherit;
}

static bool attach(struct streams *streams, enum target_kind kind, int pid, struct error *err)
{
    ARRAY_EACH (stream, streams->all) {
        if ((stream_ignores_target(stream) && stream->writers.count > 0) || opens_on_demand(stream))
            continue;
        ARRAY_EACH (ring, ring_owner(streams, stream)->rings)
            if (!add_writer(streams, stream, ring, kind, pid, err))
                return false;
    }
    return true;
}

/* Opens the target's cgroup directory. For other targets it succeeds and leaves *fd unchanged. */
static bool open_cgroup(const struct target *target, int *fd, struct error *err)
{
    if (target->kind != TARGET_CGROUP)
        return true;
    *fd = open(target->cgroup_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *fd >= 0 || error_errno(err, "opening %s", target->cgroup_dir);
}

/* Opens the events on every thread of the target.
 *
 * A new thread inherits its creator's events. If a thread starts while we attach, we cannot tell
 * whether it inherited them, and attaching it as well could count it twice. So we close everything
 * and start again. After several attempts we accept missing a few threads, since a process that
 * starts them this fast is most likely making short-lived ones. */
static bool attach_threads(struct streams *streams, const struct target *target, struct error *err)
{
    for (int attempt = 1;; attempt++) {
        SCOPED(pids) before = {0};
        SCOPED(pids) after = {0};
        ARRAY_EACH (pid, target->pids.list)
            procfs_list_threads(*pid, &before);
        ARRAY_EACH (tid, before.list)
            if (!attach(streams, target->kind, (int)*tid, err))
                return false;
        ARRAY_EACH (pid, target->pids.list)
            procfs_list_threads(*pid, &after);
        bool has_new_threads = false;
        ARRAY_EACH (tid, after.list)
            has_new_threads |= !pids_contain(&before, *tid);
        if (!has_new_threads || attempt == ATTACH_ATTEMPTS)
            return true;
        close_events(streams);
    }
}

/* Adds the streams that the offcpu event needs. The stream at index, which every event has, is
 * changed to sample stacks, or to record context switches if stacks are not permitted. */
static void add_offcpu_streams(struct streams *streams, uint32_t index,
                               const struct perf_features *features, struct plan_event *event)
{
    offcpu_choose_sources(event, features);
    struct stream stream = {.event = event, .event_index = index, .kind = STREAM_SWITCHES};
    stream.attr = offcpu_switches_attr();
    if (!event->offcpu.has_stacks) {
        streams->all.items[index] = stream;
        return;
    }
    streams->all.items[index].kind = STREAM_SWITCH_STACKS;
    streams->all.items[index].attr = offcpu_stacks_attr(event, event->attr.sample_period);

    struct stream step = streams->all.items[index];
    step.shares_rings = step.is_standby = true;
    step.owner_index = index;
    for (size_t i = 1; event->offcpu.budget_hz && i < SWITCH_BUDGET_STEPS; i++) {
        step.attr = offcpu_stacks_attr(event, switch_budget_periods[i]);
        ARRAY_PUSH(streams->all, step);
    }
    ARRAY_PUSH(streams->all, stream);

    stream.kind = STREAM_WAKEUPS;
    stream.attr = offcpu_wakeups_attr(event);
    stream.shares_rings = true;
    stream.owner_index = streams->all.count - 1;
    if (event->offcpu.wakeup_id)
        ARRAY_PUSH(streams->all, stream);
}

/* Returns how many streams fit into half of the limit on open files. With tasks as the target, a
 * stream takes a file for each thread and CPU. */
static size_t count_affordable_streams(const struct target *target)
{
    SCOPED(pids) tids = {0};
    ARRAY_EACH (pid, target->pids.list)
        procfs_list_threads(*pid, &tids);
    SCOPED(cpus) cpus = {0};
    cpus_list("present", &cpus);
    size_t stream_files = tids.list.count * cpus.list.count;
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return target_follows_tasks(target) ? files.rlim_cur / 2 / MAX(stream_files, 1) : SIZE_MAX;
}

/* Adds the fine streams of the event at index, if it is a clock with a rate. */
static void add_fine_streams(struct streams *streams, uint32_t index)
{
    struct stream fine = streams->all.items[index];
    if (!event_is_clock(&fine.attr) || !fine.attr.freq)
        return;
    uint64_t least_hz = 2 * fine.attr.sample_freq;
    uint64_t most_hz = MIN(perf_unthrottled_hz(), MAX_FINE_FACTOR * fine.attr.sample_freq);
    fine.is_fine = fine.is_standby = fine.shares_rings = fine.lacks_output = true;
    fine.owner_index = index;
    fine.attr.freq = false;
    for (size_t i = 0; i < FINE_STREAMS; i++) {
        uint64_t hz = NS_PER_S / fine_periods_ns[i];
        fine.attr.sample_period = fine_periods_ns[i];
        if (hz >= least_hz && hz <= most_hz)
            ARRAY_PUSH(streams->all, fine);
    }
}

static uint64_t ring_span_ns(const struct stream *fine, size_t ring_bytes)
{
    return ring_bytes / typical_record_bytes(&fine->attr) * fine->attr.sample_period;
}

/* Maps rings of stream->ring_bytes on the CPUs of the owner's. A failure leaves none mapped. */
static bool map_own_rings(struct stream *stream, const struct stream *owner)
{
    ARRAY_EACH (ring, owner->rings) {
        if (!get_or_map_ring(stream, ring->cpu)) {
            unmap_stream(stream);
            return false;
        }
    }
    return true;
}

static void connect_writers(struct streams *streams, struct stream *stream)
{
    ARRAY_EACH (writer, stream->writers)
        ioctl(writer->fd, PERF_EVENT_IOC_SET_OUTPUT,
              get_or_map_ring(ring_owner(streams, stream), writer->cpu)->fd);
}

uint64_t streams_connect_fine(struct streams *streams, struct stream *fine)
{
    if (fine->lacks_output) {
        const struct stream *owner = ring_owner(streams, fine);
        fine->ring_bytes = owner->ring_bytes;
        while (ring_span_ns(fine, fine->ring_bytes) < FINE_RING_SPAN_NS &&
               2 * fine->ring_bytes * owner->rings.count <= ALL_RINGS_BYTES / 2)
            fine->ring_bytes *= 2;
        while (fine->ring_bytes > owner->ring_bytes && !map_own_rings(fine, owner))
            fine->ring_bytes /= 2;
        fine->shares_rings = fine->rings.count == 0;
        fine->lacks_output = false;
        connect_writers(streams, fine);
    }
    return ring_span_ns(fine, fine->ring_bytes);
}

uint64_t streams_boostable_hz(const struct plan *plan, uint32_t index)
{
    const struct perf_event_attr *attr = &plan->events.items[index].attr;
    if (event_is_clock(attr))
        return attr->freq ? attr->sample_freq : MAX(NS_PER_S / attr->sample_period, 1);
    /* A boost stream takes a second counter. With several hardware events the kernel might then
     * have to share counters among them, and their totals would fall. */
    size_t hardware_count = 0;
    ARRAY_EACH (event, plan->events)
        hardware_count += event_is_hardware(&event->attr);
    return event_is_hardware(attr) && attr->freq && hardware_count == 1 ? attr->sample_freq : 0;
}

/* The rate of an inherited event cannot be changed, so such an event gets a stream at the highest
 * rate allowed, and slower ones if that is high. Any other event gets one stream for all rates. */
static void add_boost_streams(struct streams *streams, uint32_t index, size_t max_streams)
{
    uint64_t ordinary_hz = streams_boostable_hz(streams->plan, index);
    bool is_inherited = target_follows_tasks(streams->target);
    struct stream boost = streams->all.items[index];
    boost.is_boost = boost.is_standby = boost.shares_rings = boost.lacks_output = true;
    boost.owner_index = index;
    boost.attr.freq = true;
    boost.attr.sample_type |= PERF_SAMPLE_PERIOD;
    boost.attr.sample_freq = streams->plan->max_boost_hz;
    if (is_inherited)
        boost.attr.sample_freq = MIN(boost.attr.sample_freq, perf_unthrottled_hz());
    while (ordinary_hz && boost.attr.sample_freq > ordinary_hz &&
           streams->all.count < max_streams) {
        ARRAY_PUSH(streams->all, boost);
        boost.attr.sample_freq /= BOOST_STEP_FACTOR;
        if (!is_inherited || boost.attr.sample_freq < LOWEST_BOOST_STEP_HZ)
            break;
    }
}

bool streams_can_boost(const struct streams *streams)
{
    ARRAY_EACH (stream, streams->all)
        if (stream->is_boost)
            return true;
    return false;
}

struct stream *streams_choose_boost(struct streams *streams, uint32_t event_index,
                                    uint64_t wanted_hz, uint64_t most_hz, uint64_t *hz)
{
    struct stream *chosen = NULL;
    ARRAY_EACH (stream, streams->all) { /* The fastest comes first. */
        uint64_t own_hz =
            opens_on_demand(stream) ? MIN(wanted_hz, most_hz) : stream->attr.sample_freq;
        if (stream->is_boost && stream->event_index == event_index && own_hz <= most_hz &&
            (!chosen || own_hz >= wanted_hz)) {
            chosen = stream;
            *hz = own_hz;
        }
    }
    return chosen;
}

/* Maps the largest rings that the limits allow, unless they would overflow at the slightest delay.
 */
static bool map_boost_rings(struct stream *stream, const struct stream *owner, struct error *err)
{
    size_t budget_bytes = MIN(SAMPLE_RING_MAX_BYTES, ALL_RINGS_BYTES / 2 / owner->rings.count);
    size_t least_bytes = typical_record_bytes(&stream->attr) *
                         MAX(stream->attr.sample_freq * MIN_BOOST_RING_SPAN_NS / NS_PER_S, 2);
    least_bytes = MAX(least_bytes, SMALLEST_RING_BYTES);
    for (stream->ring_bytes = stream_ring_bytes(&stream->attr, budget_bytes);
         stream->ring_bytes >= least_bytes; stream->ring_bytes /= 2)
        if (map_own_rings(stream, owner))
            return true;
    return error_set(err, ERROR_SYSTEM,
                     "the buffers would be too small; raise 'ulimit -l', grant CAP_IPC_LOCK, or "
                     "copy less of each stack with --call-graph");
}

static bool connect_boost_writers(struct streams *streams, struct stream *stream, struct error *err)
{
    if (!opens_on_demand(stream)) {
        connect_writers(streams, stream);
        return true;
    }
    AUTO_CLOSE cgroup_fd = -1;
    if (!open_cgroup(streams->target, &cgroup_fd, err))
        return false;
    ARRAY_EACH (ring, stream->rings)
        if (!add_writer(streams, stream, ring, streams->target->kind, cgroup_fd, err))
            return false;
    return true;
}

bool streams_start_boost(struct streams *streams, struct stream *stream, uint64_t hz,
                         struct error *err)
{
    stream->attr.sample_freq = hz;
    if (!map_boost_rings(stream, &streams->all.items[stream->owner_index], err))
        return false;
    stream->shares_rings = stream->lacks_output = false;
    if (!connect_boost_writers(streams, stream, err)) {
        streams_release_boost(stream);
        return false;
    }
    stream_set_enabled(stream, true);
    return true;
}

void streams_release_boost(struct stream *stream)
{
    if (opens_on_demand(stream)) {
        close_writers(stream);
        stream->reported_lost = stream->closed_lost = 0;
    }
    unmap_stream(stream); /* This also disconnects the events that stay open. */
    stream->shares_rings = stream->lacks_output = true;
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

/* Adds a stream for the names of the functions that the kernel generates, if kernel code is
 * sampled. It writes to the rings of the metadata stream, which must be added next.
 *
 * It cannot be part of that stream, because it must not set sample_id_all. The kernel adds the size
 * of those fields to a header that all listeners share, and never takes it off. The records of
 * every later listener would then end in stale bytes, where their time and event id should be. */
static void add_symbol_stream(struct streams *streams, const struct perf_features *features)
{
    bool samples_kernel = false;
    ARRAY_EACH (stream, streams->all)
        samples_kernel |= stream->event && !stream->attr.exclude_kernel;
    struct stream symbols = {.attr = perf_dummy_attr(), .shares_rings = true};
    symbols.attr.ksymbol = true;
    symbols.owner_index = streams->all.count + 1;
    if (samples_kernel && features->kernel_symbols)
        ARRAY_PUSH(streams->all, symbols);
}

static void list_streams(struct streams *streams, struct plan *plan,
                         const struct perf_features *features)
{
    for (uint32_t i = 0; i < plan->events.count; i++) {
        struct plan_event *event = &plan->events.items[i];
        perf_adapt_event(event, features);
        ARRAY_PUSH(streams->all,
                   (struct stream){.event = event, .event_index = i, .attr = event->attr});
    }
    /* Streams that sampling can do without are left out if open files are scarce. */
    size_t max_streams = count_affordable_streams(streams->target);
    bool wants_fine_streams = target_follows_tasks(streams->target) &&
                              (plan->events.count + 1) * (1 + FINE_STREAMS) <= max_streams;
    for (uint32_t i = 0; i < plan->events.count; i++) {
        if (plan->events.items[i].is_offcpu)
            add_offcpu_streams(streams, i, features, &plan->events.items[i]);
        if (wants_fine_streams)
            add_fine_streams(streams, i);
        if (plan->events.items[i].has_rate_budget) {
            struct stream exact = streams->all.items[i];
            exact.is_exact = true;
            exact.attr.freq = false;
            exact.attr.sample_period = 1;
            exact.attr.sample_type &= ~(uint64_t)PERF_SAMPLE_PERIOD;
            ARRAY_PUSH(streams->all, exact);
        }
    }

    /* The metadata stream and that of the kernel's symbols are still to come. */
    for (uint32_t i = 0; i < plan->events.count; i++)
        add_boost_streams(streams, i, max_streams - MIN(max_streams, 2));

    /* The stream of deferred callchains also requests fork and exit records, because the kernel
     * sends no side-band records at all to a CPU-wide event that requests none of the older
     * kinds. */
    struct perf_event_attr attr = perf_dummy_attr();
    attr.sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
    attr.sample_id_all = attr.task = true;
    struct stream deferred = {.attr = attr};
    attr_set_flag(&deferred.attr, ATTR_DEFER_OUTPUT, true);
    if (plan_defers_chains(plan))
        ARRAY_PUSH(streams->all, deferred);
    if (streams->all.count + 2 <= max_streams)
        add_symbol_stream(streams, features);
    /* Never set attr.build_id. On many kernels it corrupts the mapping records of every other tool
     * on the host. Before setting any new attribute, see "Other users of perf" in docs/agent.md. */
    attr.mmap = attr.mmap2 = attr.comm = attr.comm_exec = true;
    ARRAY_PUSH(streams->all, (struct stream){.attr = attr});
}

bool streams_open(struct streams *streams, struct plan *plan, const struct target *target,
                  const struct perf_features *features, int walker_fd, struct error *err)
{
    streams->walker_fd = walker_fd;
    streams->plan = plan;
    streams->target = target;
    list_streams(streams, plan, features);
    ARRAY_EACH (stream, streams->all) {
        stream->attr.disabled = stream->attr.use_clockid = true;
        stream->attr.clockid = CLOCK_MONOTONIC;
        /* Recent kernels require privileges unless the callchain also excludes the kernel. */
        stream->attr.exclude_callchain_kernel |= stream->attr.exclude_kernel;
        stream->attr.inherit = target_follows_tasks(target) && !stream_ignores_target(stream);
        stream->attr.enable_on_exec =
            target->kind == TARGET_COMMAND && stream->attr.inherit && !stream->is_standby;
        stream->attr.read_format = features->lost_counts ? PERF_FORMAT_LOST : 0;
    }

    if (!map_rings(streams, err))
        return false;
    if (target_follows_tasks(target))
        return attach_threads(streams, target, err);
    AUTO_CLOSE cgroup_fd = -1;
    return open_cgroup(target, &cgroup_fd, err) && attach(streams, target->kind, cgroup_fd, err);
}

static uint64_t read_lost(const struct stream_writer *writer)
{
    uint64_t counts[2]; /* The event's value, and the number of lost records. */
    return read(writer->fd, counts, sizeof counts) == sizeof counts ? counts[1] : 0;
}

static void remove_writer(struct stream *stream, int cpu)
{
    ARRAY_EACH (writer, stream->writers) {
        if (writer->cpu == cpu) {
            stream->closed_lost += read_lost(writer);
            close_writer(writer);
            *writer = stream->writers.items[--stream->writers.count];
            return;
        }
    }
}

/* Opens all the events again on a CPU that has come online. The kernel stops a CPU's events
 * permanently when the CPU goes offline, but its rings can be reused. */
static bool attach_cpu(struct streams *streams, int cpu, struct error *err)
{
    AUTO_CLOSE cgroup_fd = -1;
    if (!open_cgroup(streams->target, &cgroup_fd, err))
        return false;
    ARRAY_EACH (stream, streams->all) {
        remove_writer(stream, cpu);
        SCOPED(cpus) pmu_cpus = {0};
        list_pmu_cpus(stream, &pmu_cpus);
        bool is_served = pmu_cpus.list.count == 0;
        ARRAY_EACH (served, pmu_cpus.list)
            is_served |= *served == cpu;
        if (!is_served || (stream->is_boost && stream->lacks_output))
            continue;
        const struct ring *ring = get_or_map_ring(ring_owner(streams, stream), cpu);
        if (!ring)
            return error_errno(err, "locking a buffer, which may need CAP_IPC_LOCK");
        if (!add_writer(streams, stream, ring, streams->target->kind, cgroup_fd, err))
            return false;
    }
    return true;
}

bool streams_follow_cpus(struct streams *streams)
{
    SCOPED(cpus) new_cpus = {0};
    if (!target_follows_tasks(streams->target))
        cpus_list_new(&streams->cpu_generations, &new_cpus);
    bool has_failed = false;
    ARRAY_EACH (cpu, new_cpus.list) {
        struct error err;
        if (attach_cpu(streams, *cpu, &err)) {
            log_info("CPU %d came online, and is sampled", *cpu);
            continue;
        }
        if (!streams->has_warned)
            log_warning("CPU %d came online: %s; trying again", *cpu, err.text);
        map_remove(&streams->cpu_generations, MAP_KEY(0, *cpu)); /* Retry on the next call. */
        has_failed = true;
    }
    streams->has_warned = has_failed;
    return new_cpus.list.count > 0;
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
