/* For each line of input, which holds a number of nanoseconds, spins that long and prints the
 * share of the time that interrupts took from it. They show as gaps between readings of the clock.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

enum {
    SHORTEST_GAP_NS = 1000, /* A turn of the loop takes a few dozen. */
    DEEP_STACK_BYTES = 65536,
};

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static long preemptions(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_nivcsw : 0;
}

/* Time in which another task ran counts as neither spun nor stolen. django_site.py calls this. */
double stolen_share(int64_t duration_ns);
double stolen_share(int64_t duration_ns)
{
    long preempted = preemptions();
    int64_t spun_ns = 0, stolen_ns = 0, last_ns = now_ns();
    while (spun_ns < duration_ns) {
        int64_t gap_ns = now_ns() - last_ns;
        last_ns += gap_ns;
        if (gap_ns > SHORTEST_GAP_NS) {
            long before = preempted;
            preempted = preemptions();
            last_ns = now_ns();
            if (preempted != before)
                continue;
            stolen_ns += gap_ns;
        }
        spun_ns += gap_ns;
    }
    return (double)stolen_ns / (double)spun_ns;
}

int main(void)
{
    /* The kernel's copy is as long as the stack, so this makes every sample the dearest kind. */
    volatile char ballast[DEEP_STACK_BYTES];
    for (size_t i = 0; i < sizeof ballast; i++)
        ballast[i] = (char)i;

    char line[32];
    while (fgets(line, sizeof line, stdin))
        if (printf("%.9f\n", stolen_share(strtoll(line, NULL, 10))) < 0 || fflush(stdout) != 0)
            return 1;
    return 0;
}
