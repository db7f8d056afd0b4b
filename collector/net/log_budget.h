/* Keeps what strangers can cause to a few lines of the log a minute. One thread a budget. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct log_budget {
    const char *subject; /* In the plural. The rest starts as zeroes. */
    uint64_t in_period;
    int64_t period_end_ms;
};

/* Whether the caller may log one more line. It logs itself that lines are left out, and how many.
 */
bool log_budget_take(struct log_budget *budget);
