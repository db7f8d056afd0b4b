#include "agent/live/switch_budget.h"

#include "shared/clock.h"

#define WINDOW_NS ((uint64_t)(250 * NS_PER_MS))

const uint64_t switch_budget_periods[SWITCH_BUDGET_STEPS] = {1, 7, 61, 557};

void switch_budget_init(struct switch_budget *budget, struct streams *streams)
{
    *budget = (struct switch_budget){0};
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

void switch_budget_count(struct switch_budget *budget, int cpu)
{
    while (budget->counts.count <= (size_t)cpu)
        ARRAY_PUSH(budget->counts, 0);
    budget->counts.items[cpu]++;
}

/* The first step that keeps so many switches in so much time to the budget. */
static size_t step_for(const struct switch_budget *budget, uint64_t switches, uint64_t time_ns)
{
    double allowed = (double)budget->hz * (double)time_ns / NS_PER_S;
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
    /* At the last step, recording every wake-up would cost more than all the rest. */
    if (budget->wakeups && MAX(step, budget->step) == SWITCH_BUDGET_STEPS - 1)
        stream_set_enabled(budget->wakeups, step < budget->step);
    budget->step = step;
}

void switch_budget_choose(struct switch_budget *budget, uint64_t now_ns)
{
    if (!budget->hz)
        return;
    uint64_t most = 0, elapsed_ns = now_ns - budget->window_start_ns;
    ARRAY_EACH (count, budget->counts)
        most = MAX(most, *count);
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
