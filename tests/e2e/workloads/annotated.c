/* A function with a hot line, an inlined call, a real call and a cold part. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline __attribute__((always_inline)) unsigned mix(unsigned x, unsigned divisor)
{
    return x / divisor + x % (divisor + 2); /* mix's line */
}

__attribute__((noipa)) static unsigned callee(unsigned x)
{
    for (int i = 0; i < 8; i++)
        x = x * 31 + (x >> 3);
    return x;
}

__attribute__((noipa, cold)) static void complain(unsigned x)
{
    printf("%u\n", x);
}

__attribute__((noipa)) static unsigned work(unsigned rounds, unsigned divisor)
{
    unsigned sum = 1;
    for (unsigned i = 0; i < rounds; i++) {
        /* This line has no code. */
        sum += mix(sum ^ i, divisor); /* the inlined call */
        sum += sum / (divisor + i);   /* the division */
        sum += callee(sum);           /* the real call */
        if (divisor == 12345)
            complain(sum); /* the cold call */
    }
    return sum;
}

int main(int argc, char **argv)
{
    return work((unsigned)atoi(argv[1]), (unsigned)argc + (unsigned)strlen(argv[0])) == 0;
}
