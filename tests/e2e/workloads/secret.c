/* Reads a line from stdin, and works with it on the stack. */
#include <stdio.h>

#include "burn.h"

DISTINCT static unsigned keep_secret(void)
{
    char secret[128];
    if (!fgets(secret, sizeof secret, stdin))
        return 0;
    return burn(200) + (unsigned)puts(secret);
}

int main(void)
{
    return keep_secret() == 0;
}
