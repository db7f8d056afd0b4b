/* Has what compilers learn from a profile: an indirect call with one usual target, nested inlining,
 * a biased branch, a jump table, recursion, and a static function whose name other.c uses too. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))

unsigned other(unsigned value);

INLINE unsigned rotate(unsigned value)
{
    return (value << 5 | value >> 27) * 2654435761U + value / 7;
}

INLINE unsigned scramble(unsigned value)
{
    value ^= value / 13;
    return rotate(value) % 1000003;
}

static unsigned usual(unsigned value)
{
    return scramble(value) + 1;
}

static unsigned unusual(unsigned value)
{
    return value + (unsigned)atoi("3");
}

static __attribute__((noinline)) unsigned helper(unsigned value)
{
    switch (value % 6) {
    case 0:
        return value / 3;
    case 1:
        value += other(value);
        /* fall through */
    case 2:
        return value % 977 + 5;
    case 3:
        return value / 11 + helper(value / 6);
    case 4:
        return value * value % 89;
    default:
        return value ^ 99;
    }
}

unsigned (*volatile shapes[])(unsigned) = {usual, unusual};

__attribute__((noinline)) unsigned work(long rounds)
{
    unsigned sum = 1;
    for (long i = 0; i < rounds; i++) {
        sum += shapes[i % 256 == 255](sum);
        if (i % 4 == 0)
            sum += helper(sum);
        if (rounds == 7)
            puts("never");
    }
    return sum;
}

int main(int argc, char **argv)
{
    if (argc > 2)
        raise(SIGTRAP); /* step.c starts here. */
    printf("%u\n", work(atol(argv[1])));
    return 0;
}
