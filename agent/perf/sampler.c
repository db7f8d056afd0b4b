/* The sampler sleeps in poll until a ring fills up or a timer expires, and then drains the rings.
 *
 * The pipeline must know a process's mappings as they were when a sample was taken, but mappings
 * and samples arrive in different rings, possibly on different CPUs. So every drain does these
 * steps in order:
 *
 *   1. Read the clock.
 *   2. Note how far each sample ring is filled.
 *   3. Read all the metadata rings (mappings, names, forks and exits), and the walker's ring.
 *   4. Merge the sample rings by time, up to the clock reading from step 1.
 *
 * The kernel wrote any metadata that a sample depends on before it wrote the sample, so step 3 has
 * always read that metadata. */
#include "agent/perf/sampler.h"

#include <limits.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "agent/perf/booster.h"
#include "agent/perf/budgets.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    /* A filling ring wakes the sampler anyway, so this timeout mainly serves to end batches on
     * time. */
    DRAIN_INTERVAL_MS = 1000,
    BUDGET_INTERVAL_MS = 200,
    /* When most off-CPU waits get no stack from the kernel, the agent reads the stacks of waiting
     * threads itself. It must look this often to catch them before they wake up. */
    INSPECTION_INTERVAL_MS = 10,
    CPU_POLL_INTERVAL_MS = 1000,
    /* In our samples, the time follows three words: the header, the ip, and the pid and tid. */
    SAMPLE_TIME_OFFSET = 3 * sizeof(uint64_t),
    LARGEST_METADATA_BYTES = PATH_MAX + 128,
    LARGEST_SWITCH_BYTES = 256,
    /* While it works through many samples, the sampler reads new mapping records after each this
     * many, so that it can open the mapped files before their process exits. */
    SAMPLES_BETWEEN_METADATA = 64,
};

/* A ring that still has records for the current call of drain to merge by time. */
struct source {
    uint64_t time_ns; /* The time of the ring's oldest record. */
    struct ring *ring;
    struct stream *stream;
    /* The ring holds context switches and was full, so some may have been lost. The kernel would
     * report that loss only along with its next record. */
    bool ends_in_gap;
    bool is_misdated; /* The oldest record has the time of another clock. */
};

struct sampler {
    struct streams *streams;
    struct pipeline *pipeline;
    struct runtimes *runtimes;
    struct booster *booster;
    struct boost_queue *boosts;
    pthread_t thread;
    int stop_fd;
    /* What the sampler polls: stop_fd first, then every ring. The rings of mapping, fork and exit
     * records come last, so that a shorter count leaves them out. */
    ARRAY(struct pollfd) polls;
    ARRAY(struct source) sources;
    ARRAY(struct rate_budget) rate_budgets;
    ARRAY(struct churn) churns;      /* One for each event that has fine streams. */
    const struct plan_event *offcpu; /* NULL if the plan has no offcpu event. */
    struct switch_budget switch_budget;
    struct buffer scratch;
    int64_t cpus_polled_ms;
    struct wake_budget wake_budget;
};

int64_t sampler_wall_offset_ns(void)
{
    /* If the thread was preempted between the readings, the offset is wrong, so try again. */
    for (;;) {
        int64_t before_ns = clock_read_ns(CLOCK_MONOTONIC), wall_ns = clock_read_ns(CLOCK_REALTIME);
        if (clock_read_ns(CLOCK_MONOTONIC) - before_ns < 20 * NS_PER_MS)
            return wall_ns - before_ns;
    }
}

static void read_metadata(struct sampler *sampler)
{
    struct stream *stream = streams_metadata(sampler->streams);
    ARRAY_EACH (ring, stream->rings) {
        size_t filled_bytes = ring_snapshot(ring);
        wake_budget_note(&sampler->wake_budget, filled_bytes, ring->size);
        uint64_t last_time_ns = 0;
        while (!ring_is_empty(ring)) {
            struct cursor bytes = ring_front(ring, &sampler->scratch);
            struct record record;
            if (record_parse(&stream->attr, bytes, &record)) {
                pipeline_add_metadata(sampler->pipeline, &record);
                ARRAY_EACH (churn, sampler->churns)
                    churn_note_metadata(churn, &record);
                if (record.type != PERF_RECORD_KSYMBOL) /* These have no time. */
                    last_time_ns = record.time_ns;
            }
            ring_pop(ring, bytes);
        }
        /* The kernel reports a loss only along with the next record, which may be a long time away.
         * So assume that a full ring has lost records. */
        if (filled_bytes + LARGEST_METADATA_BYTES > ring->size) {
            log_debug("process records may have been lost on CPU %d; reading /proc again",
                      ring->cpu);
            struct record gap = {.type = PERF_RECORD_LOST, .time_ns = last_time_ns};
            pipeline_add_metadata(sampler->pipeline, &gap);
        }
    }
}

/* Reads the time of the ring's oldest record, and returns whether there is a record at or before
 * until_ns. Records whose order does not matter, such as LOST, get the time 0. */
static bool update_source(struct source *source, uint64_t until_ns)
{
    if (ring_is_empty(source->ring))
        return false;
    struct perf_event_header header;
    ring_peek(source->ring, 0, &header, sizeof header);
    source->time_ns = 0;
    if (header.type == PERF_RECORD_SAMPLE)
        ring_peek(source->ring, SAMPLE_TIME_OFFSET, &source->time_ns, sizeof source->time_ns);
    else if (header.type == RECORD_CALLCHAIN_DEFERRED || record_type_is_throttling(header.type) ||
             (source->stream->kind == STREAM_SWITCHES && header.type != PERF_RECORD_LOST))
        /* In these records the time is the last word. */
        ring_peek(source->ring, header.size - sizeof source->time_ns, &source->time_ns,
                  sizeof source->time_ns);
    /* Some kernels date a software event's sample by the clock of another tool that samples the
     * same occurrence. Waiting for such a time would block the ring. */
    source->is_misdated = source->time_ns > until_ns + NS_PER_S &&
                          source->time_ns > (uint64_t)(clock_read_ns(CLOCK_MONOTONIC) + NS_PER_S);
    if (source->is_misdated)
        source->time_ns = 0;
    return source->time_ns <= until_ns;
}

/* Returns whether records that the kernel drops from this stream count as lost samples. They do not
 * if the sampler discards the stream's samples anyway, nor for an event's period-1 stream, because
 * its rate-limited stream covers them. Nor do they when only an off-CPU stack is dropped, because
 * the wait is still timed. The booster counts those of a boost stream. */
static bool counts_losses(const struct stream *stream)
{
    return stream->event && !stream->is_muted && !stream->is_exact && !stream->is_boost &&
           stream->kind != STREAM_SWITCH_STACKS;
}

/* Returns NULL unless the stream's event has fine streams. */
static struct churn *find_churn(const struct sampler *sampler, const struct stream *stream)
{
    ARRAY_EACH (churn, sampler->churns)
        if (churn->event == stream->event)
            return churn;
    return NULL;
}

static void add_ring_losses(struct sampler *sampler, const struct stream *stream, uint64_t records)
{
    struct churn *churn = find_churn(sampler, stream);
    uint64_t samples = churn ? churn_lost_samples(churn, stream, records) : records;
    if (samples > 0)
        pipeline_add_lost(sampler->pipeline, stream->event_index, LOSS_RING_FULL, samples);
}

/* Returns whether to keep a sample, and may change its weight. */
static bool keeps_sample(struct sampler *sampler, const struct source *source,
                         struct record *record)
{
    const struct stream *stream = source->stream;
    struct churn *churn = find_churn(sampler, stream);
    struct fine_sample fine = {0};
    if (churn)
        fine = churn_weigh_sample(churn, stream, source->ring->cpu, record);
    enum boost_verdict verdict = booster_judge_sample(sampler->booster, stream, record, fine);
    if (verdict != SAMPLE_NOT_BOOSTED)
        return verdict == SAMPLE_KEPT;
    return churn ? churn_keeps_sample(churn, record, fine) : !stream->is_muted;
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
    } else if (!is_valid || source->is_misdated) {
        if (!stream->is_muted)
            pipeline_add_lost(sampler->pipeline, stream->event_index, LOSS_MALFORMED, 1);
    } else if (stream->kind == STREAM_SWITCHES && record.type != PERF_RECORD_LOST) {
        switch_budget_count(&sampler->switch_budget, source->ring->cpu, &record);
        pipeline_add_scheduling(sampler->pipeline, &record);
    } else if (record.type == PERF_RECORD_SAMPLE) {
        stream->total_weight += record.sample.period;
        if (keeps_sample(sampler, source, &record))
            pipeline_add_sample(sampler->pipeline, stream->event_index, &record);
    } else if (stream->is_boost) {
        if (record.type == PERF_RECORD_LOST || record.type == PERF_RECORD_THROTTLE)
            booster_note_overload(sampler->booster, stream,
                                  record.type == PERF_RECORD_LOST ? record.lost_count : 0);
    } else if (record_type_is_throttling(record.type)) {
        if (counts_losses(stream))
            pipeline_add_throttling(sampler->pipeline, stream->event_index, &record);
    } else if (record.type == PERF_RECORD_LOST) {
        if (counts_losses(stream))
            add_ring_losses(sampler, stream, record.lost_count);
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

/* Returns the time up to which the rings have been read. */
static uint64_t drain(struct sampler *sampler)
{
    pipeline_set_wall_offset(sampler->pipeline, sampler_wall_offset_ns());
    uint64_t now_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    snapshot_sources(sampler, now_ns);
    ARRAY_EACH (budget, sampler->rate_budgets)
        rate_budget_choose(budget, now_ns);
    read_metadata(sampler);
    runtimes_read(sampler->runtimes);
    for (size_t taken = 1; sampler->sources.count > 0; taken++) {
        struct source *oldest = sampler->sources.items;
        ARRAY_EACH (source, sampler->sources)
            if (source->time_ns < oldest->time_ns)
                oldest = source;
        take_record(sampler, oldest);
        if (!update_source(oldest, now_ns)) {
            struct record gap = {.type = PERF_RECORD_LOST, .time_ns = now_ns};
            if (oldest->ends_in_gap)
                pipeline_add_scheduling(sampler->pipeline, &gap);
            *oldest = sampler->sources.items[--sampler->sources.count];
        }
        if (taken % SAMPLES_BETWEEN_METADATA == 0)
            read_metadata(sampler);
    }
    pipeline_advance(sampler->pipeline, now_ns);
    runtimes_advance(sampler->runtimes, now_ns);
    if (sampler->offcpu)
        pipeline_inspect_waits(sampler->pipeline);
    return now_ns;
}

static void list_polls(struct sampler *sampler)
{
    sampler->polls.count = 0;
    ARRAY_PUSH(sampler->polls, (struct pollfd){sampler->stop_fd, POLLIN});
    ARRAY_PUSH(sampler->polls, (struct pollfd){runtimes_poll_fd(sampler->runtimes), POLLIN});
    ARRAY_PUSH(sampler->polls, (struct pollfd){boost_queue_fd(sampler->boosts), POLLIN});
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
    /* Nothing recorded what processes did on the new CPUs until now. A LOST record makes the
     * pipeline read their state from /proc again. */
    struct record gap = {.type = PERF_RECORD_LOST, .time_ns = (uint64_t)(now_ms * NS_PER_MS)};
    pipeline_add_metadata(sampler->pipeline, &gap);
}

static int drain_interval_ms(const struct sampler *sampler)
{
    const struct plan_event *offcpu = sampler->offcpu;
    bool misses_stacks = offcpu && (!offcpu->offcpu.has_stacks || offcpu->attr.sample_period > 1 ||
                                    sampler->switch_budget.step > 0);
    if (misses_stacks)
        return INSPECTION_INTERVAL_MS;
    if (offcpu || sampler->rate_budgets.count > 0)
        return BUDGET_INTERVAL_MS;
    int64_t left_ms = pipeline_batch_left_ms(sampler->pipeline);
    return left_ms > 0 ? (int)MIN(left_ms, DRAIN_INTERVAL_MS) : BUDGET_INTERVAL_MS;
}

/* Sleeps until a ring has records or the timeout passes. Returns false if the sampler must stop. */
static bool wait_for_records(struct sampler *sampler, int timeout_ms)
{
    size_t count = sampler->polls.count;
    timeout_ms = (int)MIN(timeout_ms, pipeline_idle_left_ms(sampler->pipeline));
    timeout_ms = MIN(timeout_ms, booster_wait_ms(sampler->booster));
    int delay_ms = wake_budget_charge(&sampler->wake_budget, clock_monotonic_ms());
    if (delay_ms > 0) {
        count -= streams_metadata(sampler->streams)->rings.count;
        timeout_ms = MIN(timeout_ms, delay_ms);
    }
    return poll(sampler->polls.items, count, timeout_ms) <= 0 || !sampler->polls.items[0].revents;
}

/* The kernel reports lost records only along with a later record, so the very last losses have to
 * be read from the events' counters. */
static void add_last_losses(struct sampler *sampler)
{
    ARRAY_EACH (stream, sampler->streams->all) {
        if (!counts_losses(stream) || stream->shares_rings)
            continue;
        uint64_t lost = stream_read_lost(stream);
        ARRAY_EACH (fine, sampler->streams->all)
            if (fine->is_fine && fine->shares_rings &&
                &sampler->streams->all.items[fine->owner_index] == stream)
                lost += stream_read_lost(fine);
        if (lost > stream->reported_lost)
            add_ring_losses(sampler, stream, lost - stream->reported_lost);
    }
}

static void enable_again(struct sampler *sampler)
{
    ARRAY_EACH (stream, sampler->streams->all)
        if (stream->is_enabled && stream->attr.inherit)
            stream_set_enabled(stream, true);
}

static void *run_sampler(void *context)
{
    struct sampler *sampler = context;
    unsigned repeats_left = STREAM_ENABLE_REPEATS;
    /* The rings are first read early, to get the stacks of threads that were already blocked. */
    for (int interval_ms = INSPECTION_INTERVAL_MS; wait_for_records(sampler, interval_ms);
         interval_ms = drain_interval_ms(sampler)) {
        uint64_t drained_ns = drain(sampler);
        if (booster_update(sampler->booster, drained_ns, runtimes_walk_ns(sampler->runtimes)))
            list_polls(sampler);
        if (repeats_left > 0) {
            repeats_left--;
            enable_again(sampler);
        }
        uint64_t now_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
        switch_budget_choose(&sampler->switch_budget, now_ns);
        ARRAY_EACH (churn, sampler->churns)
            if (churn_adapt(churn, now_ns, runtimes_walk_ns(sampler->runtimes)))
                list_polls(sampler);
        follow_cpus(sampler);
    }
    ARRAY_EACH (stream, sampler->streams->all)
        stream_set_enabled(stream, false);
    drain(sampler);
    pipeline_release_held(sampler->pipeline);
    add_last_losses(sampler);
    booster_finish(sampler->booster);
    return NULL;
}

/* The records of mappings, forks and exits are enabled before /proc is read, so that no change is
 * missed in between. Samples are enabled only afterwards, because their rings could overflow while
 * /proc is being read. */
static void enable_streams(struct sampler *sampler)
{
    bool waits_for_exec = sampler->streams->target->kind == TARGET_COMMAND;
    ARRAY_EACH (stream, sampler->streams->all)
        if (!stream->event && !waits_for_exec)
            stream_set_enabled(stream, true);
    SCOPED(pids) pids = {0};
    target_list_processes(sampler->streams->target, &pids);
    ARRAY_EACH (pid, pids.list) {
        pipeline_load_process(sampler->pipeline, *pid);
        read_metadata(sampler);
        pipeline_advance(sampler->pipeline, 0); /* Opens the files that were just mapped. */
    }
    /* The time that reading /proc took was not sampled. */
    pipeline_skip_to(sampler->pipeline, (uint64_t)clock_read_ns(CLOCK_MONOTONIC));
    ARRAY_EACH (stream, sampler->streams->all)
        if (stream->event && !stream->is_standby && !stream->attr.enable_on_exec)
            stream_set_enabled(stream, true);
    if (!sampler->offcpu || waits_for_exec)
        return;
    uint64_t start_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    ARRAY_EACH (pid, pids.list) {
        SCOPED(pids) tids = {0};
        procfs_list_threads(*pid, &tids);
        ARRAY_EACH (tid, tids.list)
            pipeline_adopt_thread(sampler->pipeline, *pid, *tid, start_ns);
    }
}

struct sampler *sampler_start(struct streams *streams, struct pipeline *pipeline,
                              struct runtimes *runtimes, struct boost_queue *boosts,
                              bool reads_environments, struct error *err)
{
    int stop_fd = eventfd(0, EFD_CLOEXEC);
    if (stop_fd < 0) {
        error_errno(err, "starting the sampler");
        return NULL;
    }
    struct sampler *sampler = NEW(struct sampler);
    *sampler = (struct sampler){.streams = streams,
                                .pipeline = pipeline,
                                .runtimes = runtimes,
                                .boosts = boosts,
                                .stop_fd = stop_fd};
    sampler->booster = booster_create(streams, pipeline, boosts);
    sampler->wake_budget.is_unlimited = reads_environments;
    list_polls(sampler);
    ARRAY_EACH (stream, streams->all) {
        struct rate_budget budget = {&streams->all.items[stream->event_index], .exact = stream};
        if (stream->is_exact)
            ARRAY_PUSH(sampler->rate_budgets, budget);
        if (stream->kind == STREAM_SWITCHES)
            sampler->offcpu = stream->event;
        struct churn churn;
        if (stream->event && !stream->is_standby && churn_init(&churn, streams, stream))
            ARRAY_PUSH(sampler->churns, churn);
    }
    switch_budget_init(&sampler->switch_budget, streams);
    enable_streams(sampler);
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
    booster_destroy(sampler->booster);
    ARRAY_FREE(sampler->polls);
    ARRAY_FREE(sampler->sources);
    ARRAY_FREE(sampler->rate_budgets);
    ARRAY_EACH (churn, sampler->churns)
        churn_deinit(churn);
    ARRAY_FREE(sampler->churns);
    ARRAY_FREE(sampler->switch_budget.counts);
    buffer_deinit(&sampler->scratch);
    free(sampler);
}
