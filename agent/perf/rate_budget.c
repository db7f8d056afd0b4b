#include "agent/perf/rate_budget.h"

#include "shared/base/clock.h"

/* A drain consumes less than half of a ring whose samples it uses. So if that ring has overflowed
 * since the last snapshot, it is more than half full now. */
static bool may_have_overflowed(const struct stream *stream)
{
    ARRAY_EACH (ring, stream->rings)
        if (ring->head - ring->tail >= ring->size / 2 - stream->attr.sample_stack_user)
            return true;
    return false;
}

static void start_window(struct rate_budget *budget, uint64_t now_ns)
{
    budget->window_start_ns = now_ns;
    budget->window_start_weight = budget->thinned->total_weight;
}

static void set_fast(struct rate_budget *budget, bool is_fast, uint64_t now_ns)
{
    if (is_fast != budget->is_fast)
        stream_set_enabled(budget->exact, !is_fast);
    budget->is_fast = is_fast;
    start_window(budget, now_ns);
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
