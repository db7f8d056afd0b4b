/* Events: what a sample's weight measures, and how an agent sampled it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "shared/wire/wire.h"

#define DEFAULT_EVENT "cpu-clock"

enum event_unit {
    EVENT_UNIT_COUNT,
    EVENT_UNIT_NANOSECONDS,
    EVENT_UNIT_BYTES,
};

/* Says how weights from different times should combine. Every event that an agent samples is a sum,
 * and reports and rollups do not average gauges yet. */
enum event_aggregation {
    EVENT_SUM,   /* They add up, as CPU time does. */
    EVENT_GAUGE, /* Each is a level, such as memory in use, so their sum means nothing. */
};

struct event_type {
    const char *name; /* Borrowed. It includes modifiers, as in "cpu-clock:u". */
    enum event_unit unit;
    enum event_aggregation aggregation;
    bool is_wait; /* It measures time off the CPU, so every stack ends in the scheduler. */
};

/* Returns what the event with this name measures. An unknown name is a count that adds up. */
struct event_type event_type_of(const char *name);
const char *event_unit_name(enum event_unit unit);

/* Returns whether the weights are time, so that their rate has the unit of event_rate_unit. */
static inline bool event_is_time(struct event_type type)
{
    return type.unit == EVENT_UNIT_NANOSECONDS && type.aggregation == EVENT_SUM;
}

/* Returns what seconds of this event per second are called: "cores" on the CPU, and "threads" for
 * time spent waiting. Returns NULL if the event is not time. Every text that people read takes the
 * word from here, and the web page gets it as `rate_unit` in a report's summary. */
const char *event_rate_unit(const char *name);

/* An event, and the settings with which the agent sampled it in one batch. */
struct sampled_event {
    struct event_type type;
    uint32_t hz; /* 0 if it was sampled with a fixed period. */
    enum wire_method method;
    unsigned flags;     /* Bits of enum wire_event_flag. */
    unsigned lbr_depth; /* How many calls the processor's LBR holds, or 0. */
};
