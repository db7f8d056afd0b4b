/* Two routines of about a fifth of a millisecond each. */
#define ROUTINE(name, factor)                 \
    unsigned name(unsigned x)                 \
    {                                         \
        for (unsigned i = 0; i < 150000; i++) \
            x = x * factor + (x >> 3) + i;    \
        return x;                             \
    }

ROUTINE(squeeze, 31)
ROUTINE(scramble, 37)
