#include "agent/perf/switch_budget.h"

#include "shared/base/clock.h"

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

/* The first step at which so many switches take no more samples than are allowed. */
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

/* A part of them would be of no use, so they pause as a whole. */
static void pace_wakeups(struct switch_budget *budget, bool are_too_many, uint64_t now_ns)
{
    if (budget->wakeups->is_enabled && are_too_many) {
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
    struct switch_counts most = {0};
    ARRAY_EACH (counts, budget->counts) {
        most.switches = MAX(most.switches, counts->switches);
        most.wakeups = MAX(most.wakeups, counts->wakeups);
    }
    /* A burst may use up a whole window's samples. */
    uint64_t elapsed_ns = now_ns - budget->window_start_ns;
    double allowed = (double)budget->hz * (double)MAX(elapsed_ns, WINDOW_NS) / NS_PER_S;
    if (budget->wakeups)
        pace_wakeups(budget, (double)most.wakeups > WAKEUPS_PER_STACK * allowed, now_ns);
    set_step(budget, MAX(budget->step, step_for(most.switches, allowed)));
    if (elapsed_ns < WINDOW_NS)
        return;
    /* Going back takes a margin, against flapping. */
    set_step(budget, MIN(budget->step, step_for(most.switches + most.switches / 2, allowed)));
    budget->window_start_ns = now_ns;
    budget->counts.count = 0;
}
