#include "agent/perf/wake_budget.h"

#include "shared/base/memory.h"

void wake_budget_note(struct wake_budget *budget, size_t filled_bytes, size_t ring_bytes)
{
    budget->has_records |= filled_bytes > 0;
    budget->is_crowded |= filled_bytes > ring_bytes / 8; /* A rest could make it overflow. */
}

int wake_budget_charge(struct wake_budget *budget, int64_t now_ms)
{
    bool is_free = budget->is_unlimited || !budget->has_records || budget->is_crowded;
    budget->has_records = budget->is_crowded = false;
    if (is_free)
        return 0;
    int64_t earliest_ms = now_ms - (int64_t)WAKE_BUDGET_BURST * WAKE_BUDGET_REST_MS;
    budget->spent_until_ms =
        MIN(MAX(budget->spent_until_ms, earliest_ms), now_ms) + WAKE_BUDGET_REST_MS;
    return (int)MAX(budget->spent_until_ms - now_ms, 0);
}
