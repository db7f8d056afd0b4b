/* events faults|slow|fast|clock N: causes N events of one kind, each kind in its own function. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "burn.h"

static volatile long sink;

DISTINCT static void touch_pages(long count)
{
    long page = getpagesize();
    volatile char *pages =
        mmap(NULL, count * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)pages, count * page, MADV_NOHUGEPAGE);
    for (long i = 0; i < count; i++)
        pages[i * page] = 1;
    sink += burn(300);
}

DISTINCT static void call_kernel(long count, int pause_us)
{
    for (long i = 0; i < count; i++) {
        sink += getppid();
        if (pause_us)
            usleep(pause_us);
    }
}

/* The first of these is in the vDSO alone; the second enters the kernel through it. */
DISTINCT static void read_clocks(long ms)
{
    struct timespec now;
    for (long end = thread_cpu_ms() + ms; thread_cpu_ms() < end;)
        for (int i = 0; i < 10; i++)
            clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    long count = atol(argv[2]);
    if (strcmp(argv[1], "faults") == 0)
        touch_pages(count);
    else if (strcmp(argv[1], "clock") == 0)
        read_clocks(count);
    else
        call_kernel(count, strcmp(argv[1], "slow") == 0 ? 5000 : 0);
    return 0;
}
