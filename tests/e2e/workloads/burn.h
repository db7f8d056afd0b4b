/* Work that is measured in CPU time, so that a busy machine yields as many samples as an idle one.
 */
#pragma once
#include <time.h>

/* Keeps a function from being inlined, cloned or merged. */
#define DISTINCT __attribute__((noipa))

static inline long thread_cpu_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

DISTINCT static unsigned spin(unsigned x)
{
    for (int i = 0; i < 1000000; i++)
        x = x * 1664525 + (x >> 7) + 1013904223;
    return x;
}

DISTINCT static unsigned burn(long ms)
{
    unsigned x = 1;
    for (long end = thread_cpu_ms() + ms; thread_cpu_ms() < end;)
        x = spin(x);
    return x | 1;
}
