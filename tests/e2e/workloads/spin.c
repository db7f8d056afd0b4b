/* spin [MS]: uses that much CPU time, nearly all of it in main;outer;burn;spin. */
#include <stdlib.h>

#include "burn.h"

DISTINCT static unsigned outer(long ms)
{
    return burn(ms) + 2;
}

int main(int argc, char **argv)
{
    return outer(argc > 1 ? atol(argv[1]) : 300) == 0;
}
