/* Limits how often metadata wakes the sampler. A record is read at once, since a process's files
 * and cgroup can be found only while it lives. But a build writes thousands a second, and each
 * wake-up costs more than its record, so after a burst they are left to gather for a moment.
 * One thread at a time; all zeroes is a fresh budget. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    WAKE_BUDGET_REST_MS = 5, /* The longest that a record waits. */
    WAKE_BUDGET_BURST = 100,
};

struct wake_budget {
    bool is_unlimited;

    /* Private. */
    bool has_records, is_crowded; /* Since the last charge. */
    int64_t spent_until_ms;
};

/* Tells what was found in a ring. */
void wake_budget_note(struct wake_budget *budget, size_t filled_bytes, size_t ring_bytes);
/* Ends a wake-up, and returns for how many milliseconds metadata is not to cause the next. */
int wake_budget_charge(struct wake_budget *budget, int64_t now_ms);
