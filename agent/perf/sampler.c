/* A sample is scrubbed against the mappings of its own moment, so a drain keeps this order: read
 * the clock, note how far each sample ring is filled, read all the metadata, and only then merge
 * the samples by time, up to that clock reading. Whatever a sample depends on was written before
 * it, on whichever CPU, and has therefore been read. */
#include "agent/perf/sampler.h"

#include <limits.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "agent/perf/rate_budget.h"
#include "agent/perf/switch_budget.h"
#include "agent/perf/wake_budget.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    /* Rings wake the sampler as they fill, so it needs a timer mostly to end batches. */
    DRAIN_INTERVAL_MS = 1000,
    BUDGET_INTERVAL_MS = 200,
    /* While most waits have no stack, they must be inspected before they end. */
    INSPECTION_INTERVAL_MS = 10,
    CPU_POLL_INTERVAL_MS = 1000,
    /* Our samples start with their header, ip, and pid with tid. */
    SAMPLE_TIME_OFFSET = 3 * sizeof(uint64_t),
    LARGEST_METADATA_BYTES = PATH_MAX + 128,
    LARGEST_SWITCH_BYTES = 256,
    /* While samples are backed up, new files must still be opened before their process is gone. */
    SAMPLES_BETWEEN_METADATA = 64,
};

/* A ring with samples to merge. */
struct source {
    uint64_t time_ns; /* Of its oldest. */
    struct ring *ring;
    struct stream *stream;
    bool ends_in_gap; /* Switches may be lost, which the kernel admits only with the next one. */
};

struct sampler {
    struct streams *streams;
    struct pipeline *pipeline;
    pthread_t thread;
    int stop_fd;
    ARRAY(struct pollfd) polls; /* The first is stop_fd, and the metadata is last. */
    ARRAY(struct source) sources;
    ARRAY(struct rate_budget) budgets;
    const struct plan_event *offcpu; /* NULL if it is not among the events. */
    struct switch_budget switch_budget;
    struct buffer scratch;
    int64_t cpus_polled_ms;
    struct wake_budget wake_budget; /* For metadata. */
};

int64_t sampler_wall_offset_ns(void)
{
    /* If we were preempted between the readings, take them again. */
    for (;;) {
        int64_t before_ns = clock_read_ns(CLOCK_MONOTONIC), wall_ns = clock_read_ns(CLOCK_REALTIME);
        if (clock_read_ns(CLOCK_MONOTONIC) - before_ns < 20 * NS_PER_MS)
            return wall_ns - before_ns;
    }
}

static void read_metadata_ring(struct sampler *sampler, const struct stream *stream,
                               struct ring *ring)
{
    size_t filled_bytes = ring_snapshot(ring);
    bool was_full = filled_bytes + LARGEST_METADATA_BYTES > ring->size;
    wake_budget_note(&sampler->wake_budget, filled_bytes, ring->size);
    uint64_t last_time_ns = 0;
    while (!ring_is_empty(ring)) {
        struct cursor bytes = ring_front(ring, &sampler->scratch);
        struct record record;
        if (record_parse(&stream->attr, bytes, &record)) {
            pipeline_add_metadata(sampler->pipeline, &record);
            last_time_ns = record.time_ns;
        }
        ring_pop(ring, bytes);
    }
    /* The kernel admits a loss only with the next record, which may be long in coming. */
    if (was_full) {
        log_debug("process records may have been lost on CPU %d; reading /proc again", ring->cpu);
        pipeline_add_metadata(sampler->pipeline,
                              &(struct record){.type = PERF_RECORD_LOST, .time_ns = last_time_ns});
    }
}

static void read_metadata(struct sampler *sampler)
{
    struct stream *stream = streams_metadata(sampler->streams);
    ARRAY_EACH (ring, stream->rings)
        read_metadata_ring(sampler, stream, ring);
}

/* False if the ring has nothing up to that time. Records that have no place among the
 * samples are due at once. */
static bool update_source(struct source *source, uint64_t until_ns)
{
    if (ring_is_empty(source->ring))
        return false;
    struct perf_event_header header;
    ring_peek(source->ring, 0, &header, sizeof header);
    source->time_ns = 0;
    if (header.type == PERF_RECORD_SAMPLE)
        ring_peek(source->ring, SAMPLE_TIME_OFFSET, &source->time_ns, sizeof source->time_ns);
    else if (header.type == RECORD_CALLCHAIN_DEFERRED ||
             (source->stream->kind == STREAM_SWITCHES && header.type != PERF_RECORD_LOST))
        /* Its trailer ends with the time. */
        ring_peek(source->ring, header.size - sizeof source->time_ns, &source->time_ns,
                  sizeof source->time_ns);
    return source->time_ns <= until_ns;
}

/* What an exact twin loses, its thinned stream stands for. A wait that loses its stack
 * keeps its time. */
static bool counts_losses(const struct stream *stream)
{
    return stream->event && !stream->is_muted && !stream->is_exact_twin &&
           stream->kind != STREAM_SWITCH_STACKS;
}

static void take_record(struct sampler *sampler, const struct source *source)
{
    struct stream *stream = source->stream;
    struct cursor bytes = ring_front(source->ring, &sampler->scratch);
    ring_prefetch_next(source->ring, bytes);
    struct record record;
    bool is_valid = record_parse(&stream->attr, bytes, &record);
    if (!stream->event) {
        if (is_valid && record.type == RECORD_CALLCHAIN_DEFERRED)
            pipeline_add_deferred(sampler->pipeline, &record);
    } else if (!is_valid) {
        pipeline_add_lost(sampler->pipeline, stream->event_index, LOSS_MALFORMED, 1);
    } else if (stream->kind == STREAM_SWITCHES && record.type != PERF_RECORD_LOST) {
        switch_budget_count(&sampler->switch_budget, source->ring->cpu, &record);
        pipeline_add_scheduling(sampler->pipeline, &record);
    } else if (record.type == PERF_RECORD_SAMPLE) {
        stream->total_weight += record.sample.period;
        if (!stream->is_muted)
            pipeline_add_sample(sampler->pipeline, stream->event_index, &record);
    } else if (record.type == PERF_RECORD_LOST) {
        if (counts_losses(stream))
            pipeline_add_lost(sampler->pipeline, stream->event_index, LOSS_RING_FULL,
                              record.lost_count);
        stream->reported_lost += record.lost_count;
        if (stream->kind == STREAM_SWITCHES)
            pipeline_add_scheduling(sampler->pipeline, &record);
    }
    ring_pop(source->ring, bytes);
}

static void snapshot_sources(struct sampler *sampler, uint64_t until_ns)
{
    sampler->sources.count = 0;
    ARRAY_EACH (stream, sampler->streams->all) {
        if (stream == streams_metadata(sampler->streams))
            continue;
        ARRAY_EACH (ring, stream->rings) {
            struct source source = {.ring = ring, .stream = stream};
            bool is_full = ring_snapshot(ring) + LARGEST_SWITCH_BYTES > ring->size;
            source.ends_in_gap = is_full && stream->kind == STREAM_SWITCHES;
            if (update_source(&source, until_ns))
                ARRAY_PUSH(sampler->sources, source);
        }
    }
}

static void end_source(struct sampler *sampler, struct source *source, uint64_t now_ns)
{
    if (source->ends_in_gap)
        pipeline_add_scheduling(sampler->pipeline,
                                &(struct record){.type = PERF_RECORD_LOST, .time_ns = now_ns});
    *source = sampler->sources.items[--sampler->sources.count];
}

static void drain(struct sampler *sampler)
{
    pipeline_set_wall_offset(sampler->pipeline, sampler_wall_offset_ns());
    uint64_t now_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    snapshot_sources(sampler, now_ns);
    ARRAY_EACH (budget, sampler->budgets)
        rate_budget_choose(budget, now_ns);
    read_metadata(sampler);
    for (size_t taken = 1; sampler->sources.count > 0; taken++) {
        struct source *oldest = sampler->sources.items;
        ARRAY_EACH (source, sampler->sources)
            if (source->time_ns < oldest->time_ns)
                oldest = source;
        take_record(sampler, oldest);
        if (!update_source(oldest, now_ns))
            end_source(sampler, oldest, now_ns);
        if (taken % SAMPLES_BETWEEN_METADATA == 0)
            read_metadata(sampler);
    }
    pipeline_advance(sampler->pipeline, now_ns);
    if (sampler->offcpu)
        pipeline_inspect_waits(sampler->pipeline);
}

/* Samples lost at the very end have no later record to report them. */
static void count_unreported_losses(struct sampler *sampler)
{
    ARRAY_EACH (stream, sampler->streams->all) {
        uint64_t lost = counts_losses(stream) && !stream->is_guest ? stream_read_lost(stream) : 0;
        if (lost > stream->reported_lost)
            pipeline_add_lost(sampler->pipeline, stream->event_index, LOSS_RING_FULL,
                              lost - stream->reported_lost);
    }
}

static void list_polls(struct sampler *sampler)
{
    sampler->polls.count = 0;
    ARRAY_PUSH(sampler->polls, (struct pollfd){sampler->stop_fd, POLLIN});
    ARRAY_EACH (stream, sampler->streams->all)
        ARRAY_EACH (ring, stream->rings)
            ARRAY_PUSH(sampler->polls, (struct pollfd){ring->fd, POLLIN});
}

static void follow_cpus(struct sampler *sampler)
{
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms - sampler->cpus_polled_ms < CPU_POLL_INTERVAL_MS)
        return;
    sampler->cpus_polled_ms = now_ms;
    if (!streams_follow_cpus(sampler->streams))
        return;
    list_polls(sampler);
    /* What processes did on those CPUs until now went unrecorded. */
    struct record gap = {.type = PERF_RECORD_LOST, .time_ns = (uint64_t)(now_ms * NS_PER_MS)};
    pipeline_add_metadata(sampler->pipeline, &gap);
}

static int drain_interval_ms(const struct sampler *sampler)
{
    const struct plan_event *offcpu = sampler->offcpu;
    bool lacks_stacks = offcpu && (!offcpu->offcpu.has_stacks || offcpu->attr.sample_period > 1 ||
                                   sampler->switch_budget.step > 0);
    if (lacks_stacks)
        return INSPECTION_INTERVAL_MS;
    if (offcpu || sampler->budgets.count > 0)
        return BUDGET_INTERVAL_MS;
    int64_t left_ms = pipeline_batch_left_ms(sampler->pipeline);
    return left_ms > 0 ? (int)MIN(left_ms, DRAIN_INTERVAL_MS) : BUDGET_INTERVAL_MS;
}

/* False once the sampler is to stop. */
static bool wait_for_records(struct sampler *sampler, int timeout_ms)
{
    size_t count = sampler->polls.count;
    int rest_ms = wake_budget_charge(&sampler->wake_budget, clock_monotonic_ms());
    if (rest_ms > 0) {
        count -= streams_metadata(sampler->streams)->rings.count;
        timeout_ms = MIN(timeout_ms, rest_ms);
    }
    return poll(sampler->polls.items, count, timeout_ms) <= 0 || !sampler->polls.items[0].revents;
}

static void *run_sampler(void *context)
{
    struct sampler *sampler = context;
    /* The first drain comes soon, for the stacks of the threads that were already waiting. */
    for (int interval_ms = INSPECTION_INTERVAL_MS; wait_for_records(sampler, interval_ms);
         interval_ms = drain_interval_ms(sampler)) {
        drain(sampler);
        switch_budget_choose(&sampler->switch_budget, (uint64_t)clock_read_ns(CLOCK_MONOTONIC));
        follow_cpus(sampler);
    }
    ARRAY_EACH (stream, sampler->streams->all)
        stream_set_enabled(stream, false);
    drain(sampler);
    pipeline_release_held(sampler->pipeline);
    count_unreported_losses(sampler);
    return NULL;
}

static void adopt_threads(struct sampler *sampler, const struct pids *pids)
{
    uint64_t start_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    ARRAY_EACH (pid, pids->list) {
        SCOPED(pids) tids = {0};
        procfs_list_threads(*pid, &tids);
        ARRAY_EACH (tid, tids.list)
            pipeline_adopt_thread(sampler->pipeline, *pid, *tid, start_ns);
    }
}

/* Changes are followed before /proc is read, so none falls in between; samples start after it,
 * since reading it can take longer than a ring lasts. */
static void enable_streams(struct sampler *sampler, const struct target *target)
{
    bool waits_for_exec = target->kind == TARGET_COMMAND;
    ARRAY_EACH (stream, sampler->streams->all)
        if (!stream->event && !waits_for_exec)
            stream_set_enabled(stream, true);
    SCOPED(pids) pids = {0};
    target_list_processes(target, &pids);
    ARRAY_EACH (pid, pids.list) {
        pipeline_load_process(sampler->pipeline, *pid);
        read_metadata(sampler);
    }
    ARRAY_EACH (stream, sampler->streams->all)
        if (stream->event && !stream->is_standby && !stream->attr.enable_on_exec)
            stream_set_enabled(stream, true);
    if (sampler->offcpu && !waits_for_exec)
        adopt_threads(sampler, &pids);
}

struct sampler *sampler_start(struct streams *streams, struct pipeline *pipeline,
                              const struct target *target, bool reads_environments,
                              struct error *err)
{
    int stop_fd = eventfd(0, EFD_CLOEXEC);
    if (stop_fd < 0) {
        error_errno(err, "starting the sampler");
        return NULL;
    }
    struct sampler *sampler = NEW(struct sampler);
    *sampler = (struct sampler){streams, pipeline, .stop_fd = stop_fd};
    sampler->wake_budget.is_unlimited = reads_environments;
    list_polls(sampler);
    ARRAY_EACH (stream, streams->all)
        if (stream->is_exact_twin)
            ARRAY_PUSH(sampler->budgets,
                       (struct rate_budget){&streams->all.items[stream->event_index], stream});
    ARRAY_EACH (stream, streams->all)
        if (stream->kind == STREAM_SWITCHES)
            sampler->offcpu = stream->event;
    switch_budget_init(&sampler->switch_budget, streams);
    enable_streams(sampler, target);
    sampler->thread = thread_start("sampler", run_sampler, sampler);
    return sampler;
}

void sampler_stop(struct sampler *sampler)
{
    if (!sampler)
        return;
    eventfd_write(sampler->stop_fd, 1);
    pthread_join(sampler->thread, NULL);
    file_close(&sampler->stop_fd);
    ARRAY_FREE(sampler->polls);
    ARRAY_FREE(sampler->sources);
    ARRAY_FREE(sampler->budgets);
    switch_budget_deinit(&sampler->switch_budget);
    buffer_deinit(&sampler->scratch);
    free(sampler);
}
