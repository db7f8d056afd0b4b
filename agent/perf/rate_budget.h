/* Keeps an event that can fire very often to its budget, and records it one for one otherwise.
 *
 * The kernel's frequency mode thins a fast event well, but it also thins a slow one now and then,
 * and misjudges short bursts. A period of 1 is exact, but floods its ring and slows the program.
 * So the event is opened both ways, and each drain uses the samples of one stream and mutes the
 * other. The exact one is disabled while the event is fast. One thread at a time. */
#pragma once
#include "agent/perf/streams.h"

struct rate_budget {
    struct stream *thinned, *exact;

    /* Private. */
    bool is_fast;
    uint64_t window_start_ns, window_start_weight;
};

/* Sets is_muted in both streams for the samples up to now, after their rings' snapshots. */
void rate_budget_choose(struct rate_budget *budget, uint64_t now_ns);
