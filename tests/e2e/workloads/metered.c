/* For each line of its input, uses that many milliseconds of CPU time, and prints its CPU clock. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "burn.h"

int main(void)
{
    fprintf(stderr, "pid %d\n", getpid());
    for (char line[32]; fgets(line, sizeof line, stdin);) {
        long before_ms = thread_cpu_ms();
        burn(atol(line));
        fprintf(stderr, "used %ld ms\n", thread_cpu_ms() - before_ms);
    }
    return 0;
}
