#include "collector/net/log_budget.h"

#include <inttypes.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    PERIOD_MS = 60000,
    MAX_LINES = 20, /* In a period. */
};

bool log_budget_take(struct log_budget *budget)
{
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms >= budget->period_end_ms) {
        if (budget->in_period > MAX_LINES)
            log_warning("%" PRIu64 " earlier %s were not logged", budget->in_period - MAX_LINES,
                        budget->subject);
        budget->period_end_ms = now_ms + PERIOD_MS;
        budget->in_period = 0;
    }
    if (++budget->in_period == MAX_LINES + 1)
        log_warning("too many %s; for the rest of this minute they are only counted",
                    budget->subject);
    return budget->in_period <= MAX_LINES;
}
