/* Works where its callers lie outside the stack copy.
 *
 * usage: beyond signal|deep LEVELS
 * `signal` works in a handler on an alternate stack, and `deep` below a frame larger than any copy.
 * Both do so below LEVELS calls of descend, from the roots red and blue in turn. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "burn.h"

static volatile unsigned is_blue, result;

DISTINCT static unsigned red_leaf(void)
{
    return spin(1) + 1;
}

DISTINCT static unsigned blue_leaf(void)
{
    return spin(2) + 2;
}

DISTINCT static void on_trap(__attribute__((unused)) int number)
{
    result = is_blue ? blue_leaf() : red_leaf();
}

DISTINCT static unsigned trap(void)
{
    volatile unsigned before = spin(0) & 0;
    __asm__ volatile("int3");
    return before;
}

DISTINCT static unsigned plunge(void)
{
    volatile char pad[128 << 10];
    for (unsigned i = 0; i < sizeof pad; i += 1024)
        pad[i] = 1;
    return (is_blue ? blue_leaf() : red_leaf()) + pad[0];
}

DISTINCT static unsigned descend(unsigned (*bottom)(void), long levels)
{
    volatile unsigned below = levels > 1 ? descend(bottom, levels - 1) : bottom();
    return below;
}

DISTINCT static unsigned red(unsigned (*bottom)(void), long levels)
{
    is_blue = 0;
    return descend(bottom, levels) + 1;
}

DISTINCT static unsigned blue(unsigned (*bottom)(void), long levels)
{
    is_blue = 1;
    return descend(bottom, levels) + 2;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    static char alternate[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    sigaction(SIGTRAP, &(struct sigaction){.sa_handler = on_trap, .sa_flags = SA_ONSTACK}, NULL);
    unsigned (*bottom)(void) = strcmp(argv[1], "signal") == 0 ? trap : plunge;
    long levels = strtol(argv[2], NULL, 10);
    while (thread_cpu_ms() < 300)
        result = red(bottom, levels) + blue(bottom, levels);
    return 0;
}
