/* Spends its time in a function that is inlined, so only DWARF can name it. */
#include <time.h>

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void inlined(void)
{
    for (int i = 0; i < 1000000; i++)
        sink += (unsigned long)i;
}

static __attribute__((noinline)) void outer(void)
{
    inlined();
    sink++;
}

int main(void)
{
    while (clock() < CLOCKS_PER_SEC / 5)
        outer();
    return 0;
}
