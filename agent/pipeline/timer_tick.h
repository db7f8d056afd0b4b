/* Works out when the kernel's timer ticks happen, from the times at which events are unthrottled.
 * Most of those are ticks, and the others are spread evenly between them. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define TIMER_TICK_LENGTHS 4
#define TIMER_TICK_PHASES 32

/* All zeroes is a valid initial state. */
struct timer_tick {
    uint64_t known_ns; /* The time between ticks, or 0 if it must be worked out too. */

    /* Private. */
    uint64_t length_votes[TIMER_TICK_LENGTHS];
    unsigned phase_votes[TIMER_TICK_PHASES], total_phase_votes;
};

/* Takes the time at which an event was unthrottled, and the last time that it was before. Returns
 * whether the first is the time of a tick. */
bool timer_tick_observe(struct timer_tick *tick, uint64_t time_ns, uint64_t previous_ns);
uint64_t timer_tick_length_ns(const struct timer_tick *tick);
/* Returns how long after this time the next tick comes. */
uint64_t timer_tick_left_ns(const struct timer_tick *tick, uint64_t time_ns);
