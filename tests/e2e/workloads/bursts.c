/* bursts MS BURST_US SLEEP_US: uses MS of CPU time, and sleeps between bursts of random length. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static long cpu_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    while (cpu_us() < atol(argv[1]) * 1000) {
        for (long end = cpu_us() + rand() % (2 * atol(argv[2])); cpu_us() < end;)
            for (volatile int i = 0; i < 10000; i++)
                continue;
        if (atol(argv[3]) > 0)
            usleep(rand() % (2 * atol(argv[3])));
    }
    return 0;
}
