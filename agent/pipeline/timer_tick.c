#include "agent/pipeline/timer_tick.h"

#include <stddef.h>

#include "shared/base/clock.h"

/* Older votes lose their weight, because the clock of a recording drifts against the ticks. */
#define MAX_PHASE_VOTES 512

/* The lengths that CONFIG_HZ offers, longest first. */
static const uint64_t lengths_ns[TIMER_TICK_LENGTHS] = {NS_PER_S / 100, NS_PER_S / 250,
                                                        NS_PER_S / 300, NS_PER_S / 1000};

uint64_t timer_tick_length_ns(const struct timer_tick *tick)
{
    size_t best = 0;
    for (size_t i = 1; i < TIMER_TICK_LENGTHS; i++)
        if (tick->length_votes[i] > tick->length_votes[best])
            best = i;
    return tick->known_ns ? tick->known_ns : lengths_ns[best];
}

bool timer_tick_observe(struct timer_tick *tick, uint64_t time_ns, uint64_t previous_ns)
{
    uint64_t elapsed_ns = time_ns - previous_ns;
    for (size_t i = 0; i < TIMER_TICK_LENGTHS; i++)
        tick->length_votes[i] +=
            elapsed_ns > lengths_ns[i] / 50 * 49 && elapsed_ns < lengths_ns[i] / 50 * 51;

    if (tick->total_phase_votes == MAX_PHASE_VOTES) {
        tick->total_phase_votes = 0;
        for (size_t i = 0; i < TIMER_TICK_PHASES; i++) {
            tick->phase_votes[i] /= 2;
            tick->total_phase_votes += tick->phase_votes[i];
        }
    }
    uint64_t length_ns = timer_tick_length_ns(tick);
    unsigned votes = ++tick->phase_votes[time_ns % length_ns * TIMER_TICK_PHASES / length_ns];
    /* A phase belongs to the ticks if it has over twice the average number of votes. */
    return votes * TIMER_TICK_PHASES > 2 * ++tick->total_phase_votes;
}

uint64_t timer_tick_left_ns(const struct timer_tick *tick, uint64_t time_ns)
{
    size_t best = 0;
    for (size_t i = 1; i < TIMER_TICK_PHASES; i++)
        if (tick->phase_votes[i] > tick->phase_votes[best])
            best = i;
    uint64_t length_ns = timer_tick_length_ns(tick);
    return length_ns - (time_ns + length_ns - best * length_ns / TIMER_TICK_PHASES) % length_ns;
}
