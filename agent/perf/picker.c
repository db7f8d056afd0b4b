#include "agent/perf/picker.h"

#include <stdlib.h>
#include <string.h>

static uint64_t random_offset_ns(struct picker *picker)
{
    return (uint64_t)(erand48(picker->random_state) * (double)picker->period_ns);
}

void picker_init(struct picker *picker, uint64_t period_ns, uint64_t seed)
{
    picker->period_ns = period_ns;
    memcpy(picker->random_state, &seed, sizeof picker->random_state);
    picker->offset_ns = random_offset_ns(picker);
    picker->until_pick_ns = (int64_t)picker->offset_ns;
}

bool picker_picks(struct picker *picker, uint64_t weight_ns)
{
    picker->until_pick_ns -= (int64_t)weight_ns;
    if (picker->until_pick_ns >= 0)
        return false;
    uint64_t offset_ns = random_offset_ns(picker);
    picker->until_pick_ns += (int64_t)(picker->period_ns - picker->offset_ns + offset_ns);
    picker->offset_ns = offset_ns;
    return true;
}
