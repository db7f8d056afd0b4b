/* A workload whose profile is known. It runs until it is killed. price_orders takes three times the
 * CPU time of parse_orders, receive_orders works in the kernel, and wait_for_orders sleeps. */
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))

enum {
    SPIN_COUNT = 2000000,
    WAIT_US = 100000
};

static char orders[1 << 18];

OWN_FRAME static void spin(int count)
{
    for (volatile int i = 0; i < count; i++)
        continue;
}

OWN_FRAME static void receive_orders(void)
{
    if (getrandom(orders, sizeof orders, 0) < 0)
        abort();
}

OWN_FRAME static void parse_orders(void)
{
    spin(SPIN_COUNT);
}

OWN_FRAME static void price_orders(void)
{
    spin(3 * SPIN_COUNT);
}

OWN_FRAME static void wait_for_orders(void)
{
    usleep(WAIT_US);
}

OWN_FRAME static void serve(void)
{
    receive_orders();
    parse_orders();
    price_orders();
    wait_for_orders();
}

int main(void)
{
    for (;;)
        serve();
}
