#include "agent/perf/budgets.h"

#include "shared/base/clock.h"

#define SWITCH_WINDOW_NS ((uint64_t)(250 * NS_PER_MS))
#define WAKEUP_PAUSE_NS ((uint64_t)(2 * NS_PER_S))
#define WAKEUPS_PER_STACK 50 /* Recording a stack costs about as much as this many wake-ups. */

const uint64_t switch_budget_periods[SWITCH_BUDGET_STEPS] = {1, 7, 61, 557};

/* Returns whether any of the stream's rings may have overflowed since the sampler last read them.
 * While the sampler uses an event's exact stream, it reads less than half of each ring, so a ring
 * that has overflowed since then must still be at least half full. */
static bool may_have_overflowed(const struct stream *stream)
{
    ARRAY_EACH (ring, stream->rings)
        if (ring->head - ring->tail >= ring->size / 2 - stream->attr.sample_stack_user)
            return true;
    return false;
}

/* Chooses the rate-limited stream if is_fast is set, and otherwise the stream of every occurrence.
 * Also starts a new time window for measuring the event's rate. */
static void set_fast(struct rate_budget *budget, bool is_fast, uint64_t now_ns)
{
    if (is_fast != budget->is_fast)
        stream_set_enabled(budget->exact, !is_fast);
    budget->is_fast = is_fast;
    budget->window_start_ns = now_ns;
    budget->window_start_weight = budget->thinned->total_weight;
}

void rate_budget_choose(struct rate_budget *budget, uint64_t now_ns)
{
    uint64_t allowed = budget->thinned->attr.sample_freq * budget->thinned->rings.count;
    uint64_t events = budget->thinned->total_weight - budget->window_start_weight;
    bool was_fast = budget->is_fast;
    if (!was_fast && (events > allowed || may_have_overflowed(budget->exact)))
        set_fast(budget, true, now_ns);
    else if (now_ns - budget->window_start_ns >= NS_PER_S)
        set_fast(budget, was_fast && events > allowed / 2, now_ns);
    budget->exact->is_muted = was_fast || budget->is_fast;
    budget->thinned->is_muted = !budget->exact->is_muted;
}

void switch_budget_init(struct switch_budget *budget, struct streams *streams)
{
    *budget = (struct switch_budget){.window_start_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC)};
    size_t count = 0;
    ARRAY_EACH (stream, streams->all) {
        if (stream->kind == STREAM_WAKEUPS)
            budget->wakeups = stream;
        if (stream->kind == STREAM_SWITCH_STACKS)
            budget->steps[count++] = stream;
    }
    if (count == SWITCH_BUDGET_STEPS)
        budget->hz = budget->steps[0]->event->offcpu.budget_hz;
}

void switch_budget_count(struct switch_budget *budget, int cpu, const struct record *record)
{
    while (budget->counts.count <= (size_t)cpu)
        ARRAY_PUSH(budget->counts, (struct switch_counts){0});
    budget->counts.items[cpu].switches += record_is_switch_out(record);
    budget->counts.items[cpu].wakeups += record->type == PERF_RECORD_SAMPLE;
}

/* Returns the index of the shortest period that keeps these switches within the allowed samples. */
static size_t step_for(uint64_t switches, double allowed)
{
    size_t step = 0;
    while (step + 1 < SWITCH_BUDGET_STEPS &&
           (double)switches > allowed * (double)switch_budget_periods[step])
        step++;
    return step;
}

static void set_step(struct switch_budget *budget, size_t step)
{
    if (step == budget->step)
        return;
    stream_set_enabled(budget->steps[step], true);
    stream_set_enabled(budget->steps[budget->step], false);
    budget->step = step;
}

void switch_budget_choose(struct switch_budget *budget, uint64_t now_ns)
{
    if (!budget->hz)
        return;
    struct switch_counts most = {0};
    ARRAY_EACH (counts, budget->counts) {
        most.switches = MAX(most.switches, counts->switches);
        most.wakeups = MAX(most.wakeups, counts->wakeups);
    }
    /* The limit is measured over a time window. Even early in the window, a burst of context
     * switches may use all the samples that the window allows. */
    uint64_t elapsed_ns = now_ns - budget->window_start_ns;
    double allowed = (double)budget->hz * (double)MAX(elapsed_ns, SWITCH_WINDOW_NS) / NS_PER_S;
    /* When the kernel records too many sched_wakeup events, we disable that tracepoint for a while.
     * Recording only some of them would be useless, because dividing a wait into its blocked time
     * and its runnable time needs the wake-up of that very wait. */
    struct stream *wakeups = budget->wakeups;
    if (wakeups && wakeups->is_enabled && (double)most.wakeups > WAKEUPS_PER_STACK * allowed) {
        stream_set_enabled(wakeups, false);
        budget->wakeups_resume_ns = now_ns + WAKEUP_PAUSE_NS;
    } else if (wakeups && !wakeups->is_enabled && now_ns >= budget->wakeups_resume_ns) {
        stream_set_enabled(wakeups, true);
    }
    set_step(budget, MAX(budget->step, step_for(most.switches, allowed)));
    if (elapsed_ns < SWITCH_WINDOW_NS)
        return;
    /* Returning to a shorter period needs a 50% margin, so that the period does not oscillate. */
    set_step(budget, MIN(budget->step, step_for(most.switches + most.switches / 2, allowed)));
    budget->window_start_ns = now_ns;
    budget->counts.count = 0;
}

void wake_budget_note(struct wake_budget *budget, size_t filled_bytes, size_t ring_bytes)
{
    budget->has_records |= filled_bytes > 0;
    /* A ring this full could overflow if the sampler put off reading it. */
    budget->is_filling |= filled_bytes > ring_bytes / 8;
}

int wake_budget_charge(struct wake_budget *budget, int64_t now_ms)
{
    bool is_free = budget->is_unlimited || !budget->has_records || budget->is_filling;
    budget->has_records = budget->is_filling = false;
    if (is_free)
        return 0;
    int64_t earliest_ms = now_ms - (int64_t)WAKE_BUDGET_BURST * WAKE_BUDGET_DELAY_MS;
    budget->spent_until_ms =
        MIN(MAX(budget->spent_until_ms, earliest_ms), now_ms) + WAKE_BUDGET_DELAY_MS;
    return (int)MAX(budget->spent_until_ms - now_ms, 0);
}
