/* Burns in two nested handlers, one for each kind of frame that the kernel can build. */
#include <signal.h>

#include "burn.h"

static volatile long sink;

DISTINCT static void inner_handler(int number, siginfo_t *info, void *context)
{
    sink += burn(200) + number + (info == context);
}

DISTINCT static void outer_handler(int number)
{
    sink += raise(SIGUSR2) + number;
}

int main(void)
{
    signal(SIGUSR1, outer_handler);
    sigaction(SIGUSR2, &(struct sigaction){.sa_sigaction = inner_handler, .sa_flags = SA_SIGINFO},
              NULL);
    sink += raise(SIGUSR1);
    return 0;
}
