#include "collector/clickhouse/client/interrupt.h"

#include <signal.h>
#include <unistd.h>

#include "shared/base/memory.h"

#define GRACE_S 5

static const int held_signals[] = {SIGINT, SIGTERM, SIGHUP};
static struct sigaction previous_actions[COUNT_OF(held_signals)];
static atomic_int arrived_signal;
static atomic_bool has_arrived;

static void on_signal(int number)
{
    arrived_signal = number;
    if (!atomic_exchange(&has_arrived, true))
        alarm(GRACE_S);
}

const atomic_bool *interrupt_hold(void)
{
    for (size_t i = 0; i < COUNT_OF(held_signals); i++) {
        sigaction(held_signals[i], NULL, &previous_actions[i]);
        if (previous_actions[i].sa_handler == SIG_DFL)
            sigaction(held_signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    }
    return &has_arrived;
}

void interrupt_release(void)
{
    for (size_t i = 0; i < COUNT_OF(held_signals); i++)
        sigaction(held_signals[i], &previous_actions[i], NULL);
    if (has_arrived)
        raise(arrived_signal);
}
