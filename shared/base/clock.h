/* Reads the monotonic clock, for intervals, and the wall clock, for times that people see. */
#pragma once
#include <stdint.h>
#include <sys/time.h>
#include <time.h>

#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)

static inline int64_t clock_read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline int64_t clock_monotonic_ms(void)
{
    return clock_read_ns(CLOCK_MONOTONIC) / NS_PER_MS;
}

/* Unlike the monotonic clock, this one goes on while the host is suspended. */
static inline int64_t clock_uptime_ms(void)
{
    return clock_read_ns(CLOCK_BOOTTIME) / NS_PER_MS;
}

static inline int64_t clock_wall_ms(void)
{
    return clock_read_ns(CLOCK_REALTIME) / NS_PER_MS;
}

static inline int64_t clock_wall_s(void)
{
    return clock_read_ns(CLOCK_REALTIME) / NS_PER_S;
}

static inline struct timeval clock_timeval(int64_t ms)
{
    return (struct timeval){.tv_sec = ms / 1000, .tv_usec = ms % 1000 * 1000};
}
