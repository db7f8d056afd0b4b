/* While a boost runs, its event has a second, faster stream with rings of its own. The ordinary
 * stream goes on unchanged. Each sample's process and time decide which of the two counts:
 *
 *   - A process that a boost selects is sampled by the boost stream, and its ordinary samples are
 *     discarded. If short threads have enabled a fine stream that is faster still, that one counts.
 *   - Any other process is sampled by the ordinary stream, as if there were no boost.
 *
 * Each stream measures all of a process's time, and exactly one counts at any moment, so totals
 * stay right. Nothing is looked up when a boost starts, so it also covers processes that start
 * later.
 *
 * The boost stream runs at the rate of the fastest boost. The samples of a slower one are thinned
 * to its rate, and weigh more.
 *
 * A stream stops in two steps. It is disabled first, and its rings are unmapped after the next
 * drain. Until the stream has started again, at another rate, the ordinary samples count. */
#include "agent/perf/booster.h"

#include <inttypes.h>
#include <limits.h>

#include "agent/perf/picker.h"
#include "agent/process/selection.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

#define REVIEW_INTERVAL_NS ((uint64_t)(200 * NS_PER_MS))
/* The rate is halved when this many reviews find an overload, each soon after the last. A single
 * one is more likely a stall of the whole machine. */
#define OVERLOADS_TO_SLOW_DOWN 3
#define OVERLOAD_MEMORY_NS ((uint64_t)(5 * NS_PER_S))
/* The walks that read a runtime's frames may take one part in this many of a process's time. */
#define WALK_SHARE_DIVISOR 5

/* A slot is free while boost.id is 0. */
struct running_boost {
    struct boost boost;
    uint64_t start_ns, end_ns;
    bool has_matched; /* A selected process has been seen. */
    bool has_answered;
    struct boost_answer answer;
};

struct boosted_event {
    uint32_t index; /* In the plan. */
    uint64_t ordinary_hz;
    struct stream *stream; /* NULL unless a boost stream has rings. */
    uint64_t hz;
    uint64_t started_ns, stopped_ns; /* Its samples count from the first up to the second. */
    uint64_t seen_samples, kept_samples;
    struct picker pickers[BOOST_MAX_RUNNING]; /* One for each slot of the boosts. */
};

/* A bound on the rate, with the reason that the user is told. */
struct rate_limit {
    uint64_t hz;
    struct error reason;
};

struct booster {
    struct streams *streams;
    struct pipeline *pipeline;
    struct boost_queue *queue;
    const struct plan *plan;
    ARRAY(struct boosted_event) events;
    struct running_boost boosts[BOOST_MAX_RUNNING];
    struct rate_limit affordable; /* It only falls, until no boost is left. */
    bool is_overloaded;           /* Since the last review. */
    unsigned overload_count;
    uint64_t overloaded_ns;
    uint64_t review_ns;    /* When the next review is due, or UINT64_MAX. */
    unsigned repeats_left; /* See STREAM_ENABLE_REPEATS. */
};

#define EACH_BOOST(running, booster)                        \
    for (struct running_boost *running = (booster)->boosts; \
         (running) < (booster)->boosts + BOOST_MAX_RUNNING; (running)++)

static uint64_t monotonic_ns(void)
{
    return (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
}

struct booster *booster_create(struct streams *streams, struct pipeline *pipeline,
                               struct boost_queue *queue)
{
    struct booster *booster = NEW(struct booster);
    *booster = (struct booster){streams, pipeline, queue, streams->plan};
    booster->affordable.hz = booster->review_ns = UINT64_MAX;
    for (uint32_t i = 0; i < booster->plan->events.count; i++) {
        uint64_t hz = streams_boostable_hz(booster->plan, i);
        if (hz)
            ARRAY_PUSH(booster->events, (struct boosted_event){i, hz});
    }
    return booster;
}

void booster_destroy(struct booster *booster)
{
    EACH_BOOST(running, booster)
    boost_deinit(&running->boost);
    ARRAY_FREE(booster->events);
    free(booster);
}

static struct boosted_event *find_event(const struct booster *booster, const struct stream *stream)
{
    ARRAY_EACH (event, booster->events)
        if (event->index == stream->event_index)
            return event;
    return NULL;
}

/* Returns the fastest boost that selects the process at this time, or NULL. */
static const struct running_boost *find_fastest(struct booster *booster,
                                                const struct process *process, uint64_t time_ns)
{
    const struct running_boost *fastest = NULL;
    EACH_BOOST(running, booster)
    if (time_ns >= running->start_ns && time_ns < running->end_ns &&
        (!fastest || running->boost.hz > fastest->boost.hz) &&
        boost_selects(&running->boost, &booster->plan->labels, process))
        fastest = running;
    return fastest;
}

enum boost_verdict booster_judge_sample(struct booster *booster, const struct stream *stream,
                                        struct record *record, struct fine_sample fine)
{
    enum boost_verdict unselected = stream->is_boost ? SAMPLE_DISCARDED : SAMPLE_NOT_BOOSTED;
    struct boosted_event *event = find_event(booster, stream);
    if (!event || record->time_ns < event->started_ns || record->time_ns >= event->stopped_ns)
        return unselected;
    event->seen_samples += stream->is_boost;
    const struct process *process = pipeline_find_process(booster->pipeline, record);
    const struct running_boost *running =
        process ? find_fastest(booster, process, record->time_ns) : NULL;
    if (!running || running->boost.hz <= event->ordinary_hz)
        return unselected;

    uint64_t stream_period_ns = NS_PER_S / event->hz;
    bool uses_fine = fine.period_ns && fine.period_ns < stream_period_ns;
    if (uses_fine ? fine.weight_ns == 0 : !stream->is_boost)
        return SAMPLE_DISCARDED;
    uint64_t hz = MIN(running->boost.hz, event->hz), period_ns = NS_PER_S / hz;
    struct picker *picker = &event->pickers[running - booster->boosts];
    if (picker->period_ns != period_ns)
        picker_init(picker, period_ns, hash_word(record->time_ns));
    if (!picker_picks(picker, uses_fine ? fine.weight_ns : stream_period_ns))
        return SAMPLE_DISCARDED;
    event->kept_samples += stream->is_boost;
    record->sample.period =
        uses_fine ? period_ns : record->sample.period * period_ns / stream_period_ns;
    pipeline_note_boosted_rate(booster->pipeline, event->index, (uint32_t)hz);
    return SAMPLE_KEPT;
}

/* Reports the share of the lost records that would have been kept. */
static void report_losses(struct booster *booster, struct stream *stream, uint64_t records)
{
    const struct boosted_event *event = find_event(booster, stream);
    stream->reported_lost += records;
    uint64_t samples =
        event->seen_samples ? records * event->kept_samples / event->seen_samples : records;
    if (samples > 0)
        pipeline_add_lost(booster->pipeline, event->index, LOSS_RING_FULL, samples);
}

void booster_note_overload(struct booster *booster, struct stream *stream, uint64_t lost_records)
{
    booster->is_overloaded = true;
    report_losses(booster, stream, lost_records);
}

static void release_stream(struct booster *booster, struct boosted_event *event)
{
    struct stream *stream = TAKE(event->stream);
    uint64_t lost = stream_read_lost(stream);
    report_losses(booster, stream, lost - MIN(lost, stream->reported_lost));
    streams_release_boost(stream);
}

void booster_finish(struct booster *booster)
{
    ARRAY_EACH (event, booster->events)
        if (event->stream)
            release_stream(booster, event);
    boost_queue_close(booster->queue);
}

static void remove_boost(struct running_boost *running)
{
    boost_deinit(&running->boost);
    *running = (struct running_boost){0};
}

/* Returns the slot with this id, which is 0 for a free one, or NULL. */
static struct running_boost *find_boost(struct booster *booster, uint32_t id)
{
    EACH_BOOST(running, booster)
    if (running->boost.id == id)
        return running;
    return NULL;
}

/* Starts, renews or cancels a boost. It may take the boost's contents. */
static void accept_boost(struct booster *booster, struct boost *boost)
{
    struct running_boost *running = find_boost(booster, boost->id);
    uint64_t now_ns = monotonic_ns(), end_ns = now_ns + (uint64_t)(boost->duration_ms * NS_PER_MS);
    if (running) { /* A collector repeats its boosts after each hello, but cannot prolong them. */
        running->end_ns = MIN(running->end_ns, end_ns);
        running->has_answered = false;
    }
    struct running_boost *free_slot = find_boost(booster, 0);
    if (boost->duration_ms == 0) {
        struct boost_answer cancelled = {BOOST_CANCELLED};
        boost_queue_add_answer(booster->queue, boost, &cancelled);
    } else if (!running && !free_slot) {
        struct boost_answer refused = {BOOST_REFUSED, .reason = "it runs too many boosts already"};
        boost_queue_add_answer(booster->queue, boost, &refused);
    } else if (!running) {
        *free_slot = (struct running_boost){*boost, now_ns, end_ns};
        *boost = (struct boost){0};
    }
}

/* Returns whether there was any news. */
static bool read_queue(struct booster *booster)
{
    bool has_news = false;
    for (struct boost boost; boost_queue_take(booster->queue, &boost); has_news = true) {
        accept_boost(booster, &boost);
        boost_deinit(&boost);
    }
    if (!boost_queue_take_reconnection(booster->queue))
        return has_news;
    EACH_BOOST(running, booster)
    running->has_answered = false;
    return true;
}

static void slow_down(struct booster *booster, uint64_t failed_hz, const char *reason)
{
    booster->affordable.hz = MIN(booster->affordable.hz, failed_hz / 2);
    error_set(&booster->affordable.reason, ERROR_SYSTEM, "at %" PRIu64 " Hz, %s", failed_hz,
              reason);
}

/* Halves the rate if the agent or the sampled programs cannot bear the present one. */
static void check_cost(struct booster *booster, uint64_t now_ns, uint64_t walk_ns)
{
    uint64_t hz = 0;
    ARRAY_EACH (event, booster->events)
        if (event->stream)
            hz = MAX(hz, event->hz);
    if (booster->is_overloaded) {
        bool is_recent = now_ns - booster->overloaded_ns < OVERLOAD_MEMORY_NS;
        booster->overload_count = is_recent ? booster->overload_count + 1 : 1;
        booster->overloaded_ns = now_ns;
        booster->is_overloaded = false;
    }
    if (hz == 0)
        return;
    if (booster->overload_count >= OVERLOADS_TO_SLOW_DOWN) {
        booster->overload_count = 0;
        slow_down(booster, hz, "samples were lost or throttled");
    } else if (walk_ns * hz > NS_PER_S / WALK_SHARE_DIVISOR) {
        slow_down(booster, hz, "reading a runtime's frames slowed its process too much");
    }
}

static struct rate_limit find_limit(struct booster *booster)
{
    struct rate_limit limit = booster->affordable;
    uint64_t kernel_hz = perf_unthrottled_hz(), option_hz = booster->plan->max_boost_hz;
    if (kernel_hz < limit.hz) {
        limit.hz = kernel_hz;
        error_set(&limit.reason, ERROR_SYSTEM,
                  "kernel.perf_event_max_sample_rate leaves room for %" PRIu64 " Hz", kernel_hz);
    }
    if (option_hz <= limit.hz) {
        limit.hz = option_hz;
        error_set(&limit.reason, ERROR_SYSTEM, "its --max-boost is %" PRIu64, option_hz);
    }
    if (limit.hz > 0 && boost_queue_has_backlog(booster->queue)) {
        limit.hz = 0;
        error_set(&limit.reason, ERROR_SYSTEM, "its spool is more than half full");
    }
    return limit;
}

/* Takes one step toward the wanted rate. Returns whether rings were added or removed. */
static bool adjust_stream(struct booster *booster, struct boosted_event *event, uint64_t wanted_hz)
{
    bool has_released = event->stream && !event->stream->is_enabled;
    if (has_released)
        release_stream(booster, event);
    for (;;) {
        uint64_t most_hz = find_limit(booster).hz, hz = 0;
        struct stream *stream = NULL;
        if (MIN(wanted_hz, most_hz) > event->ordinary_hz)
            stream = streams_choose_boost(booster->streams, event->index, wanted_hz, most_hz, &hz);
        if (stream == event->stream && (!stream || hz == event->hz))
            return has_released;
        booster->repeats_left = STREAM_ENABLE_REPEATS;
        if (event->stream) {
            event->stopped_ns = monotonic_ns();
            stream_set_enabled(event->stream, false);
            return false;
        }
        struct error err;
        if (streams_start_boost(booster->streams, stream, hz, &err)) {
            *event = (struct boosted_event){event->index, event->ordinary_hz, stream,
                                            hz,           monotonic_ns(),     UINT64_MAX};
            return true;
        }
        slow_down(booster, hz, err.text);
    }
}

static struct boost_answer make_answer(struct booster *booster, const struct running_boost *running)
{
    if (!running->has_matched)
        return (struct boost_answer){BOOST_NO_MATCH};
    uint64_t granted_hz = 0, ordinary_hz = UINT64_MAX;
    ARRAY_EACH (event, booster->events) {
        ordinary_hz = MIN(ordinary_hz, event->ordinary_hz);
        if (event->stream && running->boost.hz > event->ordinary_hz)
            granted_hz = MAX(granted_hz, MIN(event->hz, running->boost.hz));
    }
    if (granted_hz > 0 && granted_hz == running->boost.hz)
        return (struct boost_answer){BOOST_BOOSTED, (uint32_t)granted_hz};

    struct boost_answer answer = {granted_hz ? BOOST_CAPPED : BOOST_REFUSED, (uint32_t)granted_hz};
    struct rate_limit limit = find_limit(booster);
    struct error *reason = &limit.reason;
    bool is_allowed = booster->plan->max_boost_hz > 0;
    if (is_allowed && booster->events.count == 0) {
        answer.status = BOOST_UNABLE;
        error_set(reason, ERROR_INPUT, "it samples no clock, nor one hardware event at a rate");
    } else if (is_allowed && running->boost.hz <= ordinary_hz) {
        error_set(reason, ERROR_INPUT, "it already samples at %" PRIu64 " Hz", ordinary_hz);
    } else if (booster->plan->max_boost_hz > ordinary_hz && !streams_can_boost(booster->streams)) {
        answer.status = BOOST_UNABLE;
        error_set(reason, ERROR_SYSTEM,
                  "when it started, 'ulimit -n' or kernel.perf_event_max_sample_rate left no room "
                  "for faster events on its target's threads");
    }
    snprintf(answer.reason, sizeof answer.reason, "%s", reason->text);
    return answer;
}

static void log_answer(uint32_t id, const struct boost_answer *answer, int64_t left_ms)
{
    if (boost_is_granted(answer))
        log_info("boost %08x: sampling at %u Hz for %" PRId64 " s%s%s", id, answer->hz,
                 (left_ms + 500) / 1000, *answer->reason ? "; " : "", answer->reason);
    else if (answer->status != BOOST_NO_MATCH)
        log_info("boost %08x is refused: %s", id, answer->reason);
}

/* Answers the boosts that are new, and those whose answer has changed. */
static void answer_boosts(struct booster *booster, uint64_t now_ns)
{
    EACH_BOOST(running, booster)
    {
        if (running->end_ns <= now_ns)
            continue;
        struct boost_answer answer = make_answer(booster, running);
        bool has_changed =
            answer.status != running->answer.status || answer.hz != running->answer.hz;
        running->boost.duration_ms = (int64_t)(running->end_ns - now_ns) / NS_PER_MS + 1;
        if (has_changed)
            log_answer(running->boost.id, &answer, running->boost.duration_ms);
        if (has_changed || !running->has_answered)
            boost_queue_add_answer(booster->queue, &running->boost, &answer);
        running->answer = answer;
        running->has_answered = true;
    }
}

/* Removes the boosts that have ended, and returns the highest rate that the others want. A boost
 * wants nothing until it selects a process, so that it costs other hosts nothing. */
static uint64_t review_boosts(struct booster *booster, uint64_t drained_ns, uint64_t now_ns)
{
    uint64_t wanted_hz = 0;
    booster->review_ns = UINT64_MAX;
    EACH_BOOST(running, booster)
    {
        if (running->boost.id && running->end_ns <= drained_ns) {
            if (boost_is_granted(&running->answer) && running->answer.hz > 0)
                log_info("boost %08x has ended", running->boost.id);
            remove_boost(running);
        }
        if (!running->boost.id)
            continue;
        booster->review_ns =
            MIN(booster->review_ns, MIN(running->end_ns, now_ns + REVIEW_INTERVAL_NS));
        running->has_matched =
            running->has_matched || boost_selects_any(&running->boost, &booster->plan->labels,
                                                      pipeline_tracker(booster->pipeline));
        if (running->has_matched && running->end_ns > now_ns)
            wanted_hz = MAX(wanted_hz, running->boost.hz);
    }
    if (booster->review_ns == UINT64_MAX)
        booster->affordable.hz = UINT64_MAX;
    return wanted_hz;
}

static void repeat_enabling(struct booster *booster)
{
    if (booster->repeats_left == 0)
        return;
    booster->repeats_left--;
    ARRAY_EACH (stream, booster->streams->all)
        if (stream->is_boost && stream->attr.inherit)
            stream_set_enabled(stream, stream->is_enabled);
}

bool booster_update(struct booster *booster, uint64_t drained_ns, uint64_t walk_ns)
{
    repeat_enabling(booster);
    if (!read_queue(booster) && drained_ns < booster->review_ns)
        return false;
    uint64_t now_ns = monotonic_ns();
    check_cost(booster, now_ns, walk_ns);
    uint64_t wanted_hz = review_boosts(booster, drained_ns, now_ns);
    bool has_new_rings = false, is_stopping = false;
    ARRAY_EACH (event, booster->events) {
        has_new_rings |= adjust_stream(booster, event, wanted_hz);
        is_stopping |= event->stream && !event->stream->is_enabled;
    }
    if (is_stopping)
        booster->review_ns = now_ns;
    else
        answer_boosts(booster, now_ns);
    return has_new_rings;
}

int booster_wait_ms(const struct booster *booster)
{
    if (booster->review_ns == UINT64_MAX)
        return INT_MAX;
    uint64_t left_ns = booster->review_ns - MIN(booster->review_ns, monotonic_ns());
    return (int)((left_ns + NS_PER_MS - 1) / NS_PER_MS);
}
