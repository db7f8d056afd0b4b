#include "agent/live/switch_budget.h"

#include "shared/clock.h"

#define WINDOW_NS ((uint64_t)(250 * NS_PER_MS))
#define WAKEUP_PAUSE_NS ((uint64_t)(2 * NS_PER_S))

enum {
    WAKEUPS_PER_STACK = 50 /* They are that much cheaper. */
};

const uint64_t switch_budget_periods[SWITCH_BUDGET_STEPS] = {1, 7, 61, 557};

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

void switch_budget_deinit(struct switch_budget *budget)
{
    ARRAY_FREE(budget->counts);
}

void switch_budget_count(struct switch_budget *budget, int cpu, const struct record *record)
{
    while (budget->counts.count <= (size_t)cpu)
        ARRAY_PUSH(budget->counts, (struct switch_counts){0});
    budget->counts.items[cpu].switches += record_is_switch_out(record);
    budget->counts.items[cpu].wakeups += record->type == PERF_RECORD_SAMPLE;
}

static double allowance(const struct switch_budget *budget, uint64_t time_ns)
{
    return (double)budget->hz * (double)time_ns / NS_PER_S;
}

/* The first step that keeps so many switches in so much time to the budget. */
static size_t step_for(const struct switch_budget *budget, uint64_t switches, uint64_t time_ns)
{
    double allowed = allowance(budget, time_ns);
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

/* A part of them would be of no use, so they pause as a whole. */
static void pace_wakeups(struct switch_budget *budget, uint64_t wakeups, uint64_t now_ns)
{
    uint64_t elapsed_ns = MAX(now_ns - budget->window_start_ns, WINDOW_NS);
    if (budget->wakeups->is_enabled &&
        (double)wakeups > WAKEUPS_PER_STACK * allowance(budget, elapsed_ns)) {
        stream_set_enabled(budget->wakeups, false);
        budget->wakeups_resume_ns = now_ns + WAKEUP_PAUSE_NS;
    } else if (!budget->wakeups->is_enabled && now_ns >= budget->wakeups_resume_ns) {
        stream_set_enabled(budget->wakeups, true);
    }
}

void switch_budget_choose(struct switch_budget *budget, uint64_t now_ns)
{
    if (!budget->hz)
        return;
    uint64_t most = 0, elapsed_ns = now_ns - budget->window_start_ns;
    uint64_t most_wakeups = 0;
    ARRAY_EACH (counts, budget->counts) {
        most = MAX(most, counts->switches);
        most_wakeups = MAX(most_wakeups, counts->wakeups);
    }
    if (budget->wakeups)
        pace_wakeups(budget, most_wakeups, now_ns);
    /* A burst may use up a whole window's samples. Going back takes a margin, against flapping. */
    if (step_for(budget, most, MAX(elapsed_ns, WINDOW_NS)) > budget->step)
        set_step(budget, step_for(budget, most, elapsed_ns));
    else if (elapsed_ns >= WINDOW_NS)
        set_step(budget, MIN(budget->step, step_for(budget, most + most / 2, elapsed_ns)));
    else
        return;
    budget->window_start_ns = now_ns;
    budget->counts.count = 0;
}
