/* When an event takes more samples within one timer tick than kernel.perf_event_max_sample_rate
 * allows, the kernel writes a THROTTLE record and stops the event. It starts the event again, with
 * an UNTHROTTLE record, at the next tick or when the event's task is next switched in. No sample's
 * period includes the pause, in either frequency or period mode.
 *
 * The samples that were not taken are reported as lost. For the two clock events, the pause is also
 * added to the weight of the thread's next sample, so that CPU time stays right. Other events get
 * no weight, because nothing says how often they occurred.
 *
 * If a pause does not end at the next tick, or ends on an idle CPU, its thread stopped running at
 * some unknown moment. Half of the time that it could have run is counted then. */
#include "agent/pipeline/throttles.h"

#include "shared/base/clock.h"

#define MAX_PAUSES 4096
#define MAX_THREADS 4096

struct throttle_pause {
    uint64_t stream_id, start_ns;
    uint64_t interval_ns; /* The time between samples before the pause, or 0 if it is unknown. */
    uint32_t event, tid;
};

/* What is known about one event in one thread, since it was first throttled there. */
struct throttled_thread {
    int64_t unweighed_ns;              /* Throttled time that no sample has carried yet. */
    uint64_t resumed_ns, sample_count; /* The last UNTHROTTLE record, and the samples since. */
};

void throttles_init(struct throttles *throttles, const struct plan *plan, throttles_report *report,
                    void *context)
{
    *throttles = (struct throttles){plan, report, context};
    struct timespec resolution;
    if (!plan->is_imported && clock_getres(CLOCK_MONOTONIC_COARSE, &resolution) == 0)
        throttles->tick.known_ns = (uint64_t)resolution.tv_nsec;
}

void throttles_deinit(struct throttles *throttles)
{
    ARRAY_FREE(throttles->pauses);
    ARRAY_FREE(throttles->threads);
    ARRAY_FREE(throttles->fractions);
    map_deinit(&throttles->thread_by_key);
}

static struct throttled_thread *find_thread(struct throttles *throttles, uint32_t event,
                                            uint32_t tid)
{
    uint64_t position = map_get(&throttles->thread_by_key, MAP_KEY(event, tid));
    return position ? &throttles->threads.items[position - 1] : NULL;
}

static void forget_threads(struct throttles *throttles)
{
    throttles->threads.count = 0;
    map_clear(&throttles->thread_by_key);
}

static struct throttled_thread *require_thread(struct throttles *throttles, uint32_t event,
                                               uint32_t tid)
{
    if (map_get(&throttles->thread_by_key, MAP_KEY(event, tid)))
        return find_thread(throttles, event, tid);
    if (throttles->threads.count == MAX_THREADS)
        forget_threads(throttles);
    ARRAY_PUSH(throttles->threads, (struct throttled_thread){0});
    map_put(&throttles->thread_by_key, MAP_KEY(event, tid), throttles->threads.count);
    return &throttles->threads.items[throttles->threads.count - 1];
}

/* Returns the CPU time between the samples of a clock event, or 0 for any other event. */
static uint64_t clock_period_ns(const struct throttles *throttles, uint32_t event)
{
    const struct perf_event_attr *attr = &throttles->plan->events.items[event].attr;
    if (!event_is_clock(attr) || attr->sample_period == 0)
        return 0;
    return attr->freq ? NS_PER_S / attr->sample_freq : attr->sample_period;
}

/* Counts the part of a pause during which its thread ran, and removes the pause from the list. */
static void end_pause(struct throttles *throttles, struct throttle_pause *pause, uint64_t length_ns,
                      bool ran_throughout)
{
    struct throttled_thread *thread = require_thread(throttles, pause->event, pause->tid);
    if (!ran_throughout)
        length_ns = MIN(length_ns, timer_tick_left_ns(&throttles->tick, pause->start_ns)) / 2;
    if (clock_period_ns(throttles, pause->event))
        thread->unweighed_ns += (int64_t)length_ns;

    while (throttles->fractions.count <= pause->event)
        ARRAY_PUSH(throttles->fractions, 0);
    double *missed = &throttles->fractions.items[pause->event];
    *missed += pause->interval_ns ? (double)length_ns / (double)pause->interval_ns : 1;
    uint64_t count = (uint64_t)*missed;
    *missed -= (double)count;
    if (count > 0)
        throttles->report(throttles->context, pause->event, count);

    const struct throttle_pause *end = throttles->pauses.items + --throttles->pauses.count;
    memmove(pause, pause + 1, (size_t)(end - pause) * sizeof *pause);
}

/* Ends the pauses that a tick would have ended by now, had their threads kept running. */
static void end_overdue_pauses(struct throttles *throttles, uint64_t now_ns)
{
    while (throttles->pauses.count > 0) {
        struct throttle_pause *oldest = throttles->pauses.items;
        uint64_t length_ns = now_ns - MIN(now_ns, oldest->start_ns);
        if (length_ns <= timer_tick_length_ns(&throttles->tick) / 4 * 5 &&
            throttles->pauses.count < MAX_PAUSES)
            return;
        end_pause(throttles, oldest, length_ns, false);
    }
}

static void start_pause(struct throttles *throttles, uint32_t event, const struct record *record)
{
    const struct throttled_thread *thread = require_thread(throttles, event, record->tid);
    uint64_t interval_ns = clock_period_ns(throttles, event);
    /* The sample that caused the throttling follows this record, and so is not counted yet. */
    if (!interval_ns && thread->resumed_ns && thread->resumed_ns < record->time_ns)
        interval_ns = (record->time_ns - thread->resumed_ns) / (thread->sample_count + 1);
    ARRAY_PUSH(throttles->pauses, (struct throttle_pause){record->stream_id, record->time_ns,
                                                          interval_ns, event, record->tid});
}

void throttles_add_record(struct throttles *throttles, uint32_t event, const struct record *record)
{
    end_overdue_pauses(throttles, record->time_ns);
    if (record->type == PERF_RECORD_THROTTLE) {
        start_pause(throttles, event, record);
        return;
    }
    struct throttled_thread *thread = require_thread(throttles, event, record->tid);
    bool is_tick = timer_tick_observe(&throttles->tick, record->time_ns, thread->resumed_ns);
    thread->resumed_ns = record->time_ns;
    thread->sample_count = 0;
    ARRAY_EACH (pause, throttles->pauses) {
        if (pause->stream_id == record->stream_id && pause->event == event) {
            bool went_idle = record->tid == 0 && pause->tid != 0;
            end_pause(throttles, pause, record->time_ns - MIN(record->time_ns, pause->start_ns),
                      is_tick && !went_idle);
            break;
        }
    }
}

uint64_t throttles_add_sample(struct throttles *throttles, uint32_t event,
                              const struct record *sample)
{
    end_overdue_pauses(throttles, sample->time_ns);
    struct throttled_thread *thread = find_thread(throttles, event, sample->tid);
    if (!thread)
        return 0;
    /* Some kernels take a sample right after they switch a throttled thread in. The period of that
     * sample already stands for a part of the pause. */
    uint64_t period_ns = clock_period_ns(throttles, event);
    uint64_t running_ns = sample->time_ns - MIN(sample->time_ns, thread->resumed_ns);
    if (thread->sample_count++ == 0 && running_ns < period_ns)
        thread->unweighed_ns -= (int64_t)(period_ns - running_ns);
    int64_t weight = MAX(thread->unweighed_ns, 0);
    thread->unweighed_ns -= weight;
    return (uint64_t)weight;
}

void throttles_finish(struct throttles *throttles)
{
    end_overdue_pauses(throttles, UINT64_MAX);
    forget_threads(throttles);
    throttles->fractions.count = 0;
}
