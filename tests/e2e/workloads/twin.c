/* One source for programs that are hard to tell apart. NAME is the hot function, and FACTOR changes
 * one instruction. PADDING adds code before it, and SHIFT moves that much code from after it to
 * before it, which leaves the sections as they were. */
#include <time.h>

#ifndef FACTOR
#define FACTOR 1001
#endif
#ifndef PADDING
#define PADDING 0
#endif
#ifndef SHIFT
#define SHIFT 0
#endif
#define TEXT(x) #x
#define NOPS(count) __asm__ volatile(".rept " TEXT(count) "\nnop\n.endr")
#define KEEP __attribute__((noipa))

KEEP void before(void)
{
    NOPS(PADDING + SHIFT);
}

KEEP unsigned NAME(unsigned x)
{
    for (int i = 0; i < 1000000; i++)
        x = x * x * FACTOR + 1;
    return x;
}

KEEP void after(void)
{
    NOPS(64 - SHIFT);
}

int main(void)
{
    unsigned x = 1;
    while (clock() < CLOCKS_PER_SEC / 20)
        x = NAME(x);
    return 0;
}
