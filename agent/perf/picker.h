/* Thins samples to one for each period. It lays their weights end to end, and picks the sample at a
 * random point of each period, so that it cannot keep step with the program. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct picker {
    uint64_t period_ns;

    /* Private. */
    int64_t until_pick_ns; /* The weight that must pass before the next sample is picked. */
    uint64_t offset_ns;    /* Where that point lies in its period. */
    unsigned short random_state[3];
};

void picker_init(struct picker *picker, uint64_t period_ns, uint64_t seed);
/* Returns whether to keep a sample. If so, it stands for a whole period. */
bool picker_picks(struct picker *picker, uint64_t weight_ns);
