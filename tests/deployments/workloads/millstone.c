/* The library of mill.c. */
#include "burn.h"

unsigned grind(long ms);

unsigned grind(long ms)
{
    return burn(ms) + 2;
}
