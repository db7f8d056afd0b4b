/* Each new thread gets its own copy of an inherited event, which starts a whole period from zero.
 * The time after a thread's last sample is never sampled, so a thread misses half a period on
 * average, and one that is shorter than a period is not seen at all.
 *
 * A clock event therefore also has fine streams with shorter periods, which are normally disabled.
 * The fork and exit records give an estimate of the missed time. While that is more than a small
 * share of the sampled time, one fine stream is enabled and its samples replace the ordinary ones.
 * They are thinned across all threads: one is kept for each requested period of their summed
 * weights, and gets that period as its weight. The rest of the agent sees no difference.
 *
 * PERF_EVENT_IOC_PERIOD cannot replace the fine streams. It does not reach existing copies, and it
 * does nothing once the task that holds the original event has exited. That happens soon even if
 * the first thread lives on, because related tasks swap their events at a context switch. */
#include "agent/perf/churn.h"

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    TOLERATED_DIVISOR = 25, /* One part in this many of the sampled time may be missed. */
    /* This many forks enable a fine stream before any exit, because threads that start together
     * also tend to end together, when it is too late. */
    FORKS_TO_ENABLE = 16,
    /* The estimate stays within this many periods of zero. That limits how long a fine stream
     * outlasts the short threads, and how long a quiet past delays it. */
    MAX_MISSED_PERIODS = 4,
    SAMPLES_PER_EXIT = 8,
    SAMPLES_PER_LIFETIME = 4, /* This one matters if long threads use most of the CPU time. */
    EXITS_PER_WINDOW = 8,
    MAX_TOTAL_HZ = 16000, /* On all CPUs together. */
    MAX_THREADS = 16384,
    /* The user is told once these are reached, and so not about a program's brief start. */
    NOTABLE_FINE_SAMPLES = 2000,
    NOTABLE_UNSEEN_THREADS = 500,
};

#define MIN_WINDOW_NS ((uint64_t)(10 * NS_PER_MS))
#define WINDOW_NS_PER_WRITER 200000 /* Switching takes system calls on each writer. */
#define MIN_RING_SPAN_NS ((uint64_t)(25 * NS_PER_MS))
#define MAX_RING_SPAN_NS ((uint64_t)(100 * NS_PER_MS))
/* The walks that read a runtime's frames may take this share of the target's time. At a high rate
 * they may take more, up to this long for each sample that is kept. */
#define MAX_WALK_SHARE 0.04
#define MAX_WALK_NS_PER_SAMPLE 500000.0
#define IS_EXIT (1ULL << 63) /* A flag in the values of `unpaired`. */

static uint64_t step_period_ns(const struct churn *churn, size_t step)
{
    return step == 0 ? churn->period_ns : churn->steps[step]->attr.sample_period;
}

bool churn_init(struct churn *churn, struct streams *streams, struct stream *ordinary)
{
    *churn = (struct churn){ordinary->event, streams, .steps = {ordinary}, .step_count = 1};
    ARRAY_EACH (stream, streams->all)
        if (stream->is_fine && stream->event == churn->event)
            churn->steps[churn->step_count++] = stream;
    if (churn->step_count == 1)
        return false;
    churn->period_ns = NS_PER_S / ordinary->attr.sample_freq;
    churn->ring_span_ns = MIN_RING_SPAN_NS;
    churn->window.start_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    picker_init(&churn->picker, churn->period_ns, churn->window.start_ns);
    return true;
}

void churn_deinit(struct churn *churn)
{
    map_deinit(&churn->unpaired);
    map_deinit(&churn->sampled);
}

static void add_missed(struct churn *churn, int64_t missed_ns)
{
    int64_t most_ns = MAX_MISSED_PERIODS * (int64_t)churn->period_ns;
    churn->missed_ns = MIN(MAX(churn->missed_ns + missed_ns, -most_ns), most_ns);
}

void churn_note_metadata(struct churn *churn, const struct record *record)
{
    bool is_exit = record->type == PERF_RECORD_EXIT;
    if (!is_exit && record->type != PERF_RECORD_FORK)
        return;
    /* A fork is charged a guess, which its exit replaces. */
    int64_t guess_ns = (int64_t)churn->period_ns / FORKS_TO_ENABLE + 1;
    if (!is_exit)
        add_missed(churn, guess_ns);

    /* The two records of a thread can be in the rings of different CPUs, and come in any order. */
    struct map_key key = MAP_KEY(0, record->tid);
    uint64_t other = map_get(&churn->unpaired, key), other_ns = other & ~IS_EXIT;
    uint64_t fork_ns = is_exit ? other_ns : record->time_ns;
    uint64_t exit_ns = is_exit ? record->time_ns : other_ns;
    if (!other || (other >= IS_EXIT) == is_exit || exit_ns < fork_ns) {
        if (churn->unpaired.count == MAX_THREADS)
            map_clear(&churn->unpaired);
        map_put(&churn->unpaired, key, record->time_ns | (is_exit ? IS_EXIT : 0));
        return;
    }
    map_remove(&churn->unpaired, key);
    add_missed(churn, (int64_t)MIN(exit_ns - fork_ns, churn->period_ns / 2) - guess_ns);
    churn->window.exits++;
    churn->window.lifetimes_ns += MIN(exit_ns - fork_ns, 2 * churn->period_ns);
}

/* Returns the CPU time that a fine sample stands for. A thread's first sample on each CPU also
 * carries the half period that the thread will miss there. */
static uint64_t fine_weight_ns(struct churn *churn, int cpu, const struct record *record)
{
    uint64_t period_ns = record->sample.period;
    struct map_key key = MAP_KEY(period_ns, (uint64_t)cpu << 32 | record->tid);
    if (map_get(&churn->sampled, key))
        return period_ns;
    if (churn->sampled.count == MAX_THREADS)
        map_clear(&churn->sampled);
    map_put(&churn->sampled, key, true);
    return period_ns + period_ns / 2;
}

struct fine_sample churn_weigh_sample(struct churn *churn, const struct stream *stream, int cpu,
                                      const struct record *record)
{
    /* The streams may share their rings, so they are told apart by their periods. */
    size_t step = record->time_ns >= churn->switched_ns ? churn->step : churn->former_step;
    struct fine_sample fine = {step > 0 ? step_period_ns(churn, step) : 0};
    if (stream->is_boost || record->sample.period != step_period_ns(churn, step))
        return fine;
    uint64_t weight_ns = step > 0 ? fine_weight_ns(churn, cpu, record) : churn->period_ns;
    if (step > 0 && ++churn->fine_samples == NOTABLE_FINE_SAMPLES)
        log_info(
            "%s: the target starts many short threads or processes, so it is sampled every %llu "
            "us, which can slow it by several percent; sampling its cgroup or the host avoids that",
            churn->event->name, (unsigned long long)record->sample.period / 1000);
    churn->window.sampled_ns += weight_ns;
    add_missed(churn, -(int64_t)weight_ns / TOLERATED_DIVISOR);
    fine.weight_ns = step > 0 ? weight_ns : 0;
    return fine;
}

bool churn_keeps_sample(struct churn *churn, struct record *record, struct fine_sample fine)
{
    if (fine.period_ns == 0)
        return record->sample.period == churn->period_ns;
    record->sample.period = churn->period_ns;
    return fine.weight_ns > 0 && picker_picks(&churn->picker, fine.weight_ns);
}

uint64_t churn_lost_samples(struct churn *churn, const struct stream *stream, uint64_t records)
{
    if (!stream->is_fine && churn->step == 0)
        return records;
    const struct stream *writer = stream->is_fine ? stream : churn->steps[churn->step];
    if (writer != stream && !writer->shares_rings)
        return 0; /* The ring held only ordinary samples, which are not in use. */
    churn->ring_span_ns = MIN(2 * churn->ring_span_ns, MAX_RING_SPAN_NS);
    uint64_t record_ns = writer->attr.sample_period;
    if (writer->shares_rings) /* Some of the records were ordinary samples of the same time. */
        record_ns = record_ns * churn->period_ns / (record_ns + churn->period_ns);
    churn->lost_ns += records * record_ns;
    uint64_t samples = churn->lost_ns / churn->period_ns;
    churn->lost_ns %= churn->period_ns;
    return samples;
}

/* The ordinary stream is never disabled, so that it keeps its place in each thread's period. */
static void enable_only_the_step(struct churn *churn)
{
    for (size_t step = 1; step < churn->step_count; step++)
        if (step != churn->step)
            stream_set_enabled(churn->steps[step], false);
    if (churn->step > 0)
        stream_set_enabled(churn->steps[churn->step], true);
}

static void set_step(struct churn *churn, size_t step)
{
    if (step == churn->step)
        return;
    log_debug("%s: sampling every %llu us%s", churn->event->name,
              (unsigned long long)step_period_ns(churn, step) / 1000,
              step > 0 ? " because of short threads" : " again");
    if (step > 0)
        stream_set_enabled(churn->steps[step], true);
    churn->switched_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    churn->former_step = churn->step;
    churn->step = step;
    enable_only_the_step(churn);
    churn->repeats_left = STREAM_ENABLE_REPEATS;
}

/* Returns the period that suits the window's threads. */
static uint64_t wanted_period_ns(const struct churn *churn)
{
    const struct churn_window *window = &churn->window;
    if (window->exits == 0)
        return churn->period_ns / SAMPLES_PER_EXIT;
    /* The ordinary samples say little about short threads, so their lifetimes stand in. */
    uint64_t used_ns = churn->step > 0 ? window->sampled_ns : window->lifetimes_ns;
    return MIN(used_ns / SAMPLES_PER_EXIT, window->lifetimes_ns / SAMPLES_PER_LIFETIME) /
           window->exits;
}

/* The kernel runs the walk at every fine sample, although few of them are kept. Moving to a shorter
 * period needs a 25% margin, so that the step does not oscillate. */
static bool are_walks_too_slow(const struct churn *churn, size_t step, uint64_t walk_ns)
{
    if (step > churn->step)
        walk_ns += walk_ns / 4;
    double max_share = MAX(MAX_WALK_SHARE, MAX_WALK_NS_PER_SAMPLE / (double)churn->period_ns);
    return (double)walk_ns > max_share * (double)step_period_ns(churn, step);
}

/* Returns the first fine step that is short enough, or else the last that can be afforded. */
static size_t choose_step(struct churn *churn, uint64_t now_ns, uint64_t walk_ns)
{
    uint64_t elapsed_ns = MAX(now_ns - churn->window.start_ns, MIN_WINDOW_NS);
    double busy_cpus = (double)churn->window.sampled_ns / (double)elapsed_ns;
    uint64_t wanted_ns = wanted_period_ns(churn);
    size_t chosen = 0;
    for (size_t step = 1; step < churn->step_count; step++) {
        uint64_t period_ns = step_period_ns(churn, step);
        if (busy_cpus * NS_PER_S / (double)period_ns > MAX_TOTAL_HZ ||
            are_walks_too_slow(churn, step, walk_ns) ||
            streams_connect_fine(churn->streams, churn->steps[step]) < churn->ring_span_ns)
            break;
        chosen = step;
        /* Returning to a longer period needs a 50% margin, so that the step does not oscillate. */
        if (period_ns + (step < churn->step ? period_ns / 2 : 0) <= wanted_ns)
            break;
    }
    return chosen;
}

static bool is_window_over(const struct churn *churn, uint64_t now_ns)
{
    uint64_t length_ns = MAX(MIN_WINDOW_NS, churn->steps[0]->writers.count * WINDOW_NS_PER_WRITER);
    return churn->window.exits >= EXITS_PER_WINDOW && now_ns >= churn->window.start_ns + length_ns;
}

static void count_unseen_threads(struct churn *churn)
{
    const struct churn_window *window = &churn->window;
    uint64_t period_ns = step_period_ns(churn, churn->step);
    if (window->lifetimes_ns >= window->exits * period_ns ||
        churn->unseen_threads >= NOTABLE_UNSEEN_THREADS)
        return;
    churn->unseen_threads += window->exits;
    if (churn->unseen_threads >= NOTABLE_UNSEEN_THREADS)
        log_warning("%s: many of the target's threads or processes end within %llu us, and are "
                    "mostly missed; sample its cgroup or the host to see them",
                    churn->event->name, (unsigned long long)period_ns / 1000);
}

bool churn_adapt(struct churn *churn, uint64_t now_ns, uint64_t walk_ns)
{
    if (churn->repeats_left > 0) {
        churn->repeats_left--;
        enable_only_the_step(churn);
    }
    bool is_due = churn->step > 0 ? is_window_over(churn, now_ns) ||
                                        are_walks_too_slow(churn, churn->step, walk_ns)
                                  : churn->missed_ns >= (int64_t)churn->period_ns;
    bool has_ended = churn->missed_ns <= 0;
    if (!is_due && !has_ended)
        return false;
    set_step(churn, has_ended ? 0 : choose_step(churn, now_ns, walk_ns));
    if (!has_ended)
        count_unseen_threads(churn);
    churn->window = (struct churn_window){.start_ns = now_ns};
    return !has_ended;
}
