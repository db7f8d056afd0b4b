#include "agent/pipeline/pipeline.h"

#include "agent/encode/sample_encoder.h"
#include "agent/pipeline/deferred.h"
#include "agent/pipeline/offcpu.h"
#include "shared/base/clock.h"

/* This also keeps a batch within the wire format's limits on samples, addresses and binaries. */
#define FULL_BATCH_BYTES MIB
#define ID_PATIENCE_S 120 /* How long a batch stays open for a file that is being hashed. */
/* The first batches are short, so that results show soon. Each repeats its tables, so they are few.
 */
#define SPAN_GROWTH 4

struct pipeline {
    struct pipeline_setup setup;
    struct tracker *tracker;
    struct kernel_functions kernel_functions;
    struct batch_writer writer;
    struct sample_encoder encoder;
    struct deferred deferred;
    struct offcpu *offcpu; /* NULL unless the plan has that event. */
    uint32_t offcpu_event;
    struct pipeline_totals totals;
    uint64_t now_ns;

    /* Of the batch being filled. */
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

static void encode(struct pipeline *pipeline, uint32_t event, const struct record *record,
                   const struct thread *thread, enum thread_state state)
{
    pipeline->writer.time_ns = record->time_ns;
    sample_encoder_add(&pipeline->encoder, event,
                       (uint64_t)(current_second(pipeline) - pipeline->start_ms / 1000), record,
                       thread, state);
    pipeline->totals.samples++;
    if (!pipeline->setup.plan->is_imported &&
        batch_writer_bytes(&pipeline->writer) >= FULL_BATCH_BYTES)
        pipeline_flush(pipeline);
}

static void encode_sample(void *context, uint32_t event, const struct record *record,
                          const struct thread *thread)
{
    encode(context, event, record, thread, THREAD_STATE_NONE);
}

static void encode_wait(void *context, const struct record *record, const struct thread *thread,
                        enum thread_state state)
{
    struct pipeline *pipeline = context;
    encode(pipeline, pipeline->offcpu_event, record, thread, state);
}

static const struct thread *find_thread(void *context, uint32_t pid, uint32_t tid)
{
    struct pipeline *pipeline = context;
    return tracker_thread(pipeline->tracker, pid, tid, pipeline->opened_ns);
}

static void create_offcpu(struct pipeline *pipeline)
{
    const struct plan *plan = pipeline->setup.plan;
    ARRAY_EACH (event, plan->events) {
        if (!event->is_offcpu)
            continue;
        pipeline->offcpu_event = (uint32_t)(event - plan->events.items);
        pipeline->offcpu = offcpu_create(&(struct offcpu_setup){
            plan, event, pipeline->setup.system, find_thread, encode_wait, pipeline});
    }
}

struct pipeline *pipeline_create(const struct pipeline_setup *setup)
{
    struct pipeline *pipeline = NEW(struct pipeline);
    pipeline->setup = *setup;
    pipeline->now_ns = pipeline->opened_ns = setup->start_ns;
    pipeline->start_ms = current_ms(pipeline);
    pipeline->span_s = 1;
    /* Counting from the time in microseconds keeps instances apart across runs of the agent. */
    uint64_t first_instance = (setup->start_ns + (uint64_t)setup->wall_offset_ns) / 1000;
    pipeline->tracker = tracker_create(setup->system, setup->binaries, first_instance);
    batch_writer_init(&pipeline->writer, setup->plan, setup->binaries);
    pipeline->writer.system = setup->system;
    pipeline->writer.kernel_functions = &pipeline->kernel_functions;
    if (setup->system->is_running)
        pipeline->writer.jit = jit_create(setup->system, setup->binaries);
    pipeline->encoder =
        (struct sample_encoder){&pipeline->writer, setup->system, arch_by_name(setup->plan->arch)};
    pipeline->deferred = (struct deferred){encode_sample, pipeline};
    create_offcpu(pipeline);
    return pipeline;
}

void pipeline_destroy(struct pipeline *pipeline)
{
    if (!pipeline)
        return;
    offcpu_destroy(pipeline->offcpu);
    deferred_deinit(&pipeline->deferred);
    sample_encoder_deinit(&pipeline->encoder);
    jit_destroy(pipeline->writer.jit);
    kernel_functions_deinit(&pipeline->kernel_functions);
    batch_writer_deinit(&pipeline->writer);
    tracker_destroy(pipeline->tracker);
    free(pipeline);
}

static void seal(struct pipeline *pipeline, int64_t end_ms, int64_t next_start_ms)
{
    struct batch *batch = batch_writer_seal(&pipeline->writer, pipeline->start_ms, end_ms);
    pipeline->start_ms = next_start_ms;
    pipeline->opened_ns = pipeline->now_ns;
    binaries_expire(pipeline->setup.binaries, clock_monotonic_ms());
    pipeline->setup.deliver(pipeline->setup.context, batch);
}

void pipeline_flush(struct pipeline *pipeline)
{
    int64_t now_ms = MAX(current_ms(pipeline), pipeline->start_ms);
    seal(pipeline, now_ms + 1, now_ms);
}

static void move_clock(struct pipeline *pipeline, uint64_t time_ns)
{
    pipeline->now_ns = MAX(pipeline->now_ns, time_ns);
    tracker_advance(pipeline->tracker, pipeline->now_ns);
    int64_t start_s = pipeline->start_ms / 1000, elapsed_s = current_second(pipeline) - start_s;
    if (!pipeline->setup.plan->is_imported && elapsed_s >= pipeline->span_s &&
        (elapsed_s >= ID_PATIENCE_S || !batch_writer_awaits_id(&pipeline->writer))) {
        seal(pipeline, (start_s + MIN(elapsed_s, WIRE_MAX_SECONDS)) * 1000,
             (start_s + elapsed_s) * 1000);
        pipeline->span_s = MIN(SPAN_GROWTH * pipeline->span_s, pipeline->setup.flush_interval_s);
    }
    deferred_advance(&pipeline->deferred, pipeline->now_ns);
}

static uint64_t next_second_ns(const struct pipeline *pipeline)
{
    return (uint64_t)((current_second(pipeline) + 1) * NS_PER_S - pipeline->setup.wall_offset_ns);
}

void pipeline_advance(struct pipeline *pipeline, uint64_t time_ns)
{
    /* Each second gets its own part of a wait, before the clock leaves it. */
    for (uint64_t end_ns; pipeline->offcpu && (end_ns = next_second_ns(pipeline)) <= time_ns;) {
        offcpu_settle(pipeline->offcpu, end_ns);
        move_clock(pipeline, end_ns);
    }
    move_clock(pipeline, time_ns);
}

int64_t pipeline_batch_left_ms(const struct pipeline *pipeline)
{
    return (pipeline->start_ms / 1000 + pipeline->span_s) * 1000 - current_ms(pipeline);
}

void pipeline_skip_to(struct pipeline *pipeline, uint64_t time_ns)
{
    pipeline->now_ns = MAX(pipeline->now_ns, time_ns);
    pipeline->start_ms = current_ms(pipeline);
}

void pipeline_set_wall_offset(struct pipeline *pipeline, int64_t wall_offset_ns)
{
    /* Slewing moves both clocks alike, so anything less is the jitter of reading them. */
    if (llabs(wall_offset_ns - pipeline->setup.wall_offset_ns) < NS_PER_S / 2)
        return;
    if (pipeline->offcpu)
        offcpu_settle(pipeline->offcpu, pipeline->now_ns);
    pipeline_flush(pipeline);
    pipeline->setup.wall_offset_ns = wall_offset_ns;
    pipeline->start_ms = current_ms(pipeline);
}

void pipeline_load_process(struct pipeline *pipeline, uint32_t pid)
{
    tracker_load(pipeline->tracker, pid);
}

/* The idle task and those outside our PID namespace read as 0, and reaped ones as -1. */
static bool has_process(const struct pipeline *pipeline, const struct record *record)
{
    return pipeline->setup.plan->is_imported || (record->pid != 0 && record->pid != UINT32_MAX);
}

void pipeline_add_metadata(struct pipeline *pipeline, const struct record *record)
{
    if (has_process(pipeline, record) || record->type == PERF_RECORD_LOST)
        tracker_note(pipeline->tracker, record);
    if (record->type == PERF_RECORD_KSYMBOL)
        kernel_functions_note(&pipeline->kernel_functions, &record->symbol);
    if (record->type == PERF_RECORD_MMAP && has_process(pipeline, record) && pipeline->writer.jit)
        jit_note_mapping(pipeline->writer.jit, record->pid, record->tid, &record->mapping);
    if (record->type == PERF_RECORD_EXIT && plan_defers_chains(pipeline->setup.plan))
        deferred_note_exit(&pipeline->deferred, record->tid, record->time_ns);
}

void pipeline_add_sample(struct pipeline *pipeline, uint32_t event, const struct record *record)
{
    if (!has_process(pipeline, record))
        return;
    pipeline_advance(pipeline, record->time_ns);
    if (pipeline->offcpu && event == pipeline->offcpu_event) {
        if (record->tid != UINT32_MAX)
            offcpu_add_stack(pipeline->offcpu, record);
        return;
    }
    uint32_t tid = record->tid == UINT32_MAX ? record->pid : record->tid;
    const struct thread *thread = find_thread(pipeline, record->pid, tid);
    if (!deferred_add_sample(&pipeline->deferred, event, record, thread))
        encode_sample(pipeline, event, record, thread);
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
    if (pipeline->offcpu)
        offcpu_settle(pipeline->offcpu, pipeline->now_ns);
}

void pipeline_add_scheduling(struct pipeline *pipeline, const struct record *record)
{
    if (record->type == PERF_RECORD_LOST) {
        offcpu_note_gap(pipeline->offcpu, pipeline->now_ns, record->time_ns);
        return;
    }
    pipeline_advance(pipeline, record->time_ns);
    if (record->type == PERF_RECORD_SAMPLE) /* It is the waker's, which may be any task. */
        offcpu_add_wakeup(pipeline->offcpu, record);
    else if (has_process(pipeline, record) && record->tid != UINT32_MAX &&
             !offcpu_add_switch(pipeline->offcpu, record))
        pipeline_add_lost(pipeline, pipeline->offcpu_event, LOSS_TOO_MANY_THREADS, 1);
}

void pipeline_adopt_thread(struct pipeline *pipeline, uint32_t pid, uint32_t tid, uint64_t time_ns)
{
    offcpu_adopt(pipeline->offcpu, pid, tid, time_ns);
}

void pipeline_inspect_waits(struct pipeline *pipeline)
{
    offcpu_inspect(pipeline->offcpu, pipeline->now_ns);
}

void pipeline_add_lost(struct pipeline *pipeline, uint32_t event, enum loss_reason reason,
                       uint64_t count)
{
    losses_add(&pipeline->writer.batch->losses,
               (struct loss){event, reason, current_second(pipeline), count});
    pipeline->totals.samples += count;
    pipeline->totals.lost += count;
}

struct pipeline_totals pipeline_totals(const struct pipeline *pipeline)
{
    return pipeline->totals;
}
