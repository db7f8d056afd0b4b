#include "agent/pipeline/pipeline.h"

#include "agent/encode/batch_writer.h"
#include "agent/pipeline/deferred.h"
#include "agent/pipeline/offcpu.h"
#include "agent/pipeline/stack_holes.h"
#include "agent/pipeline/throttles.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

/* A batch of this size ends early, which also keeps it within the wire format's limits. */
#define FULL_BATCH_BYTES MIB
/* The first batch covers one second, so that results appear soon. Each later batch is this many
 * times longer, up to the flush interval, because every batch has to repeat its tables of
 * processes, threads and binaries. */
#define SPAN_GROWTH 4

struct pipeline {
    struct pipeline_setup setup;
    struct tracker *tracker;
    struct scrubber scrubber;
    struct scrubbed_sample scrubbed; /* Reused for every sample. */
    struct batch_writer writer;
    struct deferred deferred;
    struct offcpu offcpu; /* Its event is NULL unless the plan has the offcpu event. */
    uint32_t offcpu_event;
    struct stack_holes stack_holes;
    struct throttles throttles;
    bool has_warned_of_throttling;
    struct pipeline_totals totals;
    uint64_t now_ns;
    int64_t boot_ms; /* When the host booted, by the clock that setup.wall_offset_ns describes. */

    /* These fields describe the open batch. */
    uint64_t opened_ns;
    int64_t start_ms, span_s;
};

static int64_t current_ms(const struct pipeline *pipeline)
{
    return (int64_t)(pipeline->now_ns + (uint64_t)pipeline->setup.wall_offset_ns) / NS_PER_MS;
}

static int64_t current_second(const struct pipeline *pipeline)
{
    return current_ms(pipeline) / 1000;
}

static void adopt_wall_offset(struct pipeline *pipeline, int64_t wall_offset_ns)
{
    int64_t suspended_ms = clock_uptime_ms() - clock_monotonic_ms();
    pipeline->setup.wall_offset_ns = wall_offset_ns;
    pipeline->boot_ms = wall_offset_ns / NS_PER_MS - suspended_ms;
    pipeline->start_ms = current_ms(pipeline);
}

/* Delivers the closed batches in order, up to the first one that has to wait for a file's hash. */
static void deliver_closed(struct pipeline *pipeline, bool may_block)
{
    while (pipeline->writer.closed.count > 0) {
        struct batch *batch = batch_writer_seal(&pipeline->writer, may_block);
        if (!batch)
            return;
        pipeline->setup.deliver(pipeline->setup.context, batch);
    }
}

static void end_batch(struct pipeline *pipeline, int64_t end_ms, int64_t next_start_ms)
{
    pipeline->writer.open.batch->clock.boot_ms = pipeline->boot_ms;
    batch_writer_close(&pipeline->writer, pipeline->start_ms, end_ms);
    pipeline->start_ms = next_start_ms;
    pipeline->opened_ns = pipeline->now_ns;
    binaries_expire(pipeline->setup.binaries, clock_monotonic_ms());
    deliver_closed(pipeline, false);
}

static void end_batch_now(struct pipeline *pipeline)
{
    int64_t now_ms = MAX(current_ms(pipeline), pipeline->start_ms);
    end_batch(pipeline, now_ms + 1, now_ms);
}

static void encode(struct pipeline *pipeline, uint32_t event, const struct scrubbed_sample *sample,
                   const struct thread *thread, enum thread_state state)
{
    uint64_t second = (uint64_t)(current_second(pipeline) - pipeline->start_ms / 1000);
    batch_writer_add(&pipeline->writer, sample, event, second, thread, state);
    pipeline->totals.samples++;
    if (!pipeline->setup.plan->is_imported &&
        batch_writer_bytes(&pipeline->writer) >= FULL_BATCH_BYTES)
        end_batch_now(pipeline);
}

static void scrub_and_encode(void *context, uint32_t event, const struct record *record,
                             const struct thread *thread)
{
    struct pipeline *pipeline = context;
    const struct plan_event *planned = &pipeline->setup.plan->events.items[event];
    scrub_sample(&pipeline->scrubber, planned, record, thread->process, &pipeline->scrubbed);
    if (system_is_live(pipeline->setup.system) && pipeline->scrubbed.header.sp) {
        stack_holes_note(&pipeline->stack_holes, thread, pipeline->scrubbed.header.sp,
                         record->sample.stack, planned->attr.sample_stack_user);
        stack_holes_fill(&pipeline->stack_holes);
    }
    if (pipeline->setup.origins)
        origins_add_to_batch(pipeline->setup.origins, record->sample.origin);
    encode(pipeline, event, &pipeline->scrubbed, thread, THREAD_STATE_NONE);
}

static void encode_wait(void *context, const struct scrubbed_sample *sample,
                        const struct thread *thread, enum thread_state state)
{
    struct pipeline *pipeline = context;
    encode(pipeline, pipeline->offcpu_event, sample, thread, state);
}

static const struct thread *find_thread(void *context, uint32_t pid, uint32_t tid)
{
    struct pipeline *pipeline = context;
    return tracker_thread(pipeline->tracker, pid, tid, pipeline->opened_ns);
}

static void report_throttled(void *context, uint32_t event, uint64_t count)
{
    struct pipeline *pipeline = context;
    if (!pipeline->has_warned_of_throttling)
        log_warning("the kernel throttled %s, so some samples count as lost; sample less often, or "
                    "raise kernel.perf_event_max_sample_rate",
                    pipeline->setup.plan->events.items[event].name);
    pipeline->has_warned_of_throttling = true;
    pipeline_add_lost(pipeline, event, LOSS_THROTTLED, count);
}

struct pipeline *pipeline_create(const struct pipeline_setup *setup)
{
    struct pipeline *pipeline = NEW(struct pipeline);
    pipeline->setup = *setup;
    pipeline->now_ns = pipeline->opened_ns = setup->start_ns;
    adopt_wall_offset(pipeline, setup->wall_offset_ns);
    pipeline->span_s = 1;
    /* Processes get serial numbers that count from the Unix time in microseconds, so that the
     * numbers differ between runs of the agent. */
    uint64_t first_instance = (setup->start_ns + (uint64_t)setup->wall_offset_ns) / 1000;
    pipeline->tracker = tracker_create(setup->system, setup->binaries, first_instance);
    pipeline->scrubber =
        (struct scrubber){.plan = setup->plan, .host_arch = arch_by_name(setup->plan->arch)};
    batch_writer_init(&pipeline->writer, setup->plan, setup->system, setup->binaries);
    pipeline->writer.origins = setup->origins;
    pipeline->writer.code.runtimes = setup->runtimes;
    if (setup->runtimes)
        tracker_set_observer(pipeline->tracker, runtimes_observer(setup->runtimes));
    pipeline->deferred = (struct deferred){.emit = scrub_and_encode, .context = pipeline};
    throttles_init(&pipeline->throttles, setup->plan, report_throttled, pipeline);
    pipeline->offcpu = (struct offcpu){.scrubber = &pipeline->scrubber,
                                       .system = setup->system,
                                       .runtimes = setup->runtimes,
                                       .find_thread = find_thread,
                                       .emit = encode_wait,
                                       .context = pipeline};
    ARRAY_EACH (event, setup->plan->events) {
        if (event->is_offcpu) {
            pipeline->offcpu.event = event;
            pipeline->offcpu_event = (uint32_t)(event - setup->plan->events.items);
        }
    }
    return pipeline;
}

void pipeline_destroy(struct pipeline *pipeline)
{
    if (!pipeline)
        return;
    offcpu_deinit(&pipeline->offcpu);
    deferred_deinit(&pipeline->deferred);
    throttles_deinit(&pipeline->throttles);
    stack_holes_deinit(&pipeline->stack_holes);
    scrubbed_sample_deinit(&pipeline->scrubbed);
    batch_writer_deinit(&pipeline->writer);
    tracker_destroy(pipeline->tracker);
    free(pipeline);
}

void pipeline_flush(struct pipeline *pipeline)
{
    end_batch_now(pipeline);
    deliver_closed(pipeline, true);
}

void pipeline_finish(struct pipeline *pipeline)
{
    pipeline->writer.is_finishing = true;
    pipeline_flush(pipeline);
}

static void move_clock(struct pipeline *pipeline, uint64_t time_ns)
{
    pipeline->now_ns = MAX(pipeline->now_ns, time_ns);
    tracker_advance(pipeline->tracker, pipeline->now_ns);
    int64_t start_s = pipeline->start_ms / 1000, elapsed_s = current_second(pipeline) - start_s;
    if (!pipeline->setup.plan->is_imported && elapsed_s >= pipeline->span_s) {
        end_batch(pipeline, (start_s + MIN(elapsed_s, WIRE_MAX_SECONDS)) * 1000,
                  (start_s + elapsed_s) * 1000);
        pipeline->span_s = MIN(SPAN_GROWTH * pipeline->span_s, pipeline->setup.flush_interval_s);
    }
    deliver_closed(pipeline, false);
    deferred_advance(&pipeline->deferred, pipeline->now_ns);
}

void pipeline_advance(struct pipeline *pipeline, uint64_t time_ns)
{
    /* Off-CPU time is emitted at the end of every second, so that a long wait is spread over the
     * seconds that it lasted. */
    while (pipeline->offcpu.event) {
        uint64_t end_ns =
            (uint64_t)((current_second(pipeline) + 1) * NS_PER_S - pipeline->setup.wall_offset_ns);
        if (end_ns > time_ns)
            break;
        offcpu_flush(&pipeline->offcpu, end_ns);
        move_clock(pipeline, end_ns);
    }
    move_clock(pipeline, time_ns);
}

int64_t pipeline_batch_left_ms(const struct pipeline *pipeline)
{
    if (pipeline->writer.closed.count > 0)
        return 0;
    return (pipeline->start_ms / 1000 + pipeline->span_s) * 1000 - current_ms(pipeline);
}

int64_t pipeline_idle_left_ms(const struct pipeline *pipeline)
{
    uint64_t due_ns = tracker_due_ns(pipeline->tracker);
    return (int64_t)((due_ns - MIN(due_ns, pipeline->now_ns)) / NS_PER_MS) + 1;
}

void pipeline_skip_to(struct pipeline *pipeline, uint64_t time_ns)
{
    pipeline->now_ns = MAX(pipeline->now_ns, time_ns);
    pipeline->start_ms = current_ms(pipeline);
}

void pipeline_set_wall_offset(struct pipeline *pipeline, int64_t wall_offset_ns)
{
    /* NTP slews the wall clock and the monotonic clock equally. So a small change in their offset
     * is only measurement noise, and a large one means that the wall clock was set. */
    if (llabs(wall_offset_ns - pipeline->setup.wall_offset_ns) < NS_PER_S / 2)
        return;
    offcpu_flush(&pipeline->offcpu, pipeline->now_ns);
    end_batch_now(pipeline);
    adopt_wall_offset(pipeline, wall_offset_ns);
}

void pipeline_load_process(struct pipeline *pipeline, uint32_t pid)
{
    tracker_load(pipeline->tracker, pid);
}

/* Returns whether a record belongs to a process that can be described. The kernel reports pid 0 for
 * the idle task and for tasks outside the agent's PID namespace, and -1 for a reaped task. */
static bool has_process(const struct pipeline *pipeline, const struct record *record)
{
    return pipeline->setup.plan->is_imported || (record->pid != 0 && record->pid != UINT32_MAX);
}

void pipeline_add_metadata(struct pipeline *pipeline, const struct record *record)
{
    if (has_process(pipeline, record) || record->type == PERF_RECORD_LOST)
        tracker_note(pipeline->tracker, record);
    if (record->type == PERF_RECORD_KSYMBOL)
        kernel_functions_note(&pipeline->writer.code.kernel_functions, &record->symbol);
    if (record->type == PERF_RECORD_MMAP && has_process(pipeline, record) &&
        system_is_live(pipeline->setup.system))
        jit_note_mapping(&pipeline->writer.code.jit, record->pid, record->tid, &record->mapping);
    if (record->type == PERF_RECORD_EXIT && plan_defers_chains(pipeline->setup.plan))
        deferred_note_exit(&pipeline->deferred, record->tid, record->time_ns);
}

static const struct thread *find_sampled_thread(struct pipeline *pipeline,
                                                const struct record *record)
{
    return find_thread(pipeline, record->pid,
                       record->tid == UINT32_MAX ? record->pid : record->tid);
}

const struct process *pipeline_find_process(struct pipeline *pipeline, const struct record *record)
{
    if (!has_process(pipeline, record))
        return NULL;
    pipeline_advance(pipeline, record->time_ns);
    return find_sampled_thread(pipeline, record)->process;
}

void pipeline_note_boosted_rate(struct pipeline *pipeline, uint32_t event, uint32_t hz)
{
    pipeline->writer.boosted_hz[event] = MAX(pipeline->writer.boosted_hz[event], hz);
}

void pipeline_add_sample(struct pipeline *pipeline, uint32_t event, const struct record *record)
{
    if (!has_process(pipeline, record))
        return;
    pipeline_advance(pipeline, record->time_ns);
    if (pipeline->offcpu.event && event == pipeline->offcpu_event) {
        if (record->tid != UINT32_MAX)
            offcpu_add_stack(&pipeline->offcpu, record);
        return;
    }
    struct record completed = *record;
    record = &completed;
    if (throttles_are_active(&pipeline->throttles))
        completed.sample.period += throttles_add_sample(&pipeline->throttles, event, record);
    const struct thread *thread = find_sampled_thread(pipeline, record);
    bool is_tracepoint =
        pipeline->setup.plan->events.items[event].attr.type == PERF_TYPE_TRACEPOINT;
    if (pipeline->setup.runtimes && is_tracepoint)
        runtimes_skip_tracepoint(pipeline->setup.runtimes, thread);
    else if (pipeline->setup.runtimes)
        completed.sample.runtime_frames =
            runtimes_sampled_frames(pipeline->setup.runtimes, thread, record->time_ns);
    if (!deferred_add_sample(&pipeline->deferred, event, record, thread))
        scrub_and_encode(pipeline, event, record, thread);
}

void pipeline_add_throttling(struct pipeline *pipeline, uint32_t event, const struct record *record)
{
    pipeline_advance(pipeline, record->time_ns);
    if (has_process(pipeline, record) || record->type == PERF_RECORD_UNTHROTTLE)
        throttles_add_record(&pipeline->throttles, event, record);
}

void pipeline_add_deferred(struct pipeline *pipeline, const struct record *record)
{
    pipeline_advance(pipeline, record->time_ns);
    if (!has_process(pipeline, record) || !deferred_is_waiting(&pipeline->deferred, record))
        return;
    const struct thread *thread = find_thread(pipeline, record->pid, record->tid);
    deferred_add_chain(&pipeline->deferred, record, thread->process);
}

void pipeline_release_held(struct pipeline *pipeline)
{
    deferred_release_all(&pipeline->deferred);
    throttles_finish(&pipeline->throttles);
    offcpu_flush(&pipeline->offcpu, pipeline->now_ns);
}

void pipeline_add_scheduling(struct pipeline *pipeline, const struct record *record)
{
    if (record->type == PERF_RECORD_LOST) {
        offcpu_note_gap(&pipeline->offcpu, pipeline->now_ns, record->time_ns);
        return;
    }
    pipeline_advance(pipeline, record->time_ns);
    if (record->type == PERF_RECORD_SAMPLE) /* A wake-up, whose pid is that of any waker. */
        offcpu_add_wakeup(&pipeline->offcpu, record);
    else if (has_process(pipeline, record) && record->tid != UINT32_MAX &&
             !offcpu_add_switch(&pipeline->offcpu, record))
        pipeline_add_lost(pipeline, pipeline->offcpu_event, LOSS_TOO_MANY_THREADS, 1);
}

void pipeline_adopt_thread(struct pipeline *pipeline, uint32_t pid, uint32_t tid, uint64_t time_ns)
{
    offcpu_adopt(&pipeline->offcpu, pid, tid, time_ns);
}

void pipeline_inspect_waits(struct pipeline *pipeline)
{
    offcpu_inspect(&pipeline->offcpu, pipeline->now_ns);
}

void pipeline_add_lost(struct pipeline *pipeline, uint32_t event, enum loss_reason reason,
                       uint64_t count)
{
    struct loss loss = {event, reason, .second = current_second(pipeline), .count = count};
    losses_add(&pipeline->writer.open.batch->losses, loss);
    pipeline->totals.samples += count;
    pipeline->totals.lost += count;
}

struct pipeline_totals pipeline_totals(const struct pipeline *pipeline)
{
    return pipeline->totals;
}

const struct tracker *pipeline_tracker(const struct pipeline *pipeline)
{
    return pipeline->tracker;
}
