/* Something for quickstart to profile: own code, library code and system calls, for two seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

enum {
    ORDER_COUNT = 20000
};

static unsigned orders[ORDER_COUNT];

__attribute__((noinline)) static void receive_orders(void)
{
    if (getrandom(orders, sizeof orders, 0) < 0)
        abort();
}

__attribute__((noinline)) static unsigned print_invoices(void)
{
    char line[32];
    unsigned length = 0;
    for (int i = 0; i < ORDER_COUNT; i++)
        length += (unsigned)snprintf(line, sizeof line, "order %u", orders[i]);
    return length;
}

static inline unsigned scramble(unsigned x)
{
    return (x ^ (x >> 15)) * 2246822519U;
}

__attribute__((noinline)) static unsigned checksum_orders(unsigned sum)
{
    for (int round = 0; round < 30; round++)
        for (int i = 0; i < ORDER_COUNT; i++)
            sum = scramble(sum + orders[i]);
    return sum;
}

int main(void)
{
    unsigned sum = 0;
    while (clock() < 2 * CLOCKS_PER_SEC) {
        receive_orders();
        sum += checksum_orders(print_invoices());
    }
    printf("demo: the checksum is %08x\n", sum);
    return 0;
}
