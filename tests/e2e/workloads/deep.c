/* Goes about 200 KiB deep, again and again, from one of two roots. The leaf is named after the
 * root, so every stack shows whether its outer frames are its own.
 *
 * usage: deep distinct|twin ROUNDS WORK [ONE_IN [THREADS]]
 * WORK is the loop count at each level, on the way down and up. With `twin` the roots' frames have
 * one size, so nothing below them differs: the worst case for stitching. The roots take turns,
 * or with ONE_IN the blue root has one dive in so many, at random. THREADS threads, one after the
 * other, each make ROUNDS dives. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define KEEP __attribute__((noipa))

enum {
    LEVELS = 200
};
typedef unsigned leaf_function(unsigned);
static unsigned work;

static inline __attribute__((always_inline)) unsigned churn(unsigned n)
{
    unsigned x = n;
    while (n--)
        x = x * x + n;
    return x;
}

KEEP unsigned red_leaf(unsigned n)
{
    return churn(n);
}

KEEP unsigned blue_leaf(unsigned n)
{
    return churn(n) + 1;
}

KEEP unsigned descend(leaf_function *leaf, unsigned levels)
{
    volatile unsigned pad[256];
    pad[0] = leaf(work);
    pad[255] = levels ? descend(leaf, levels - 1) : 0;
    return leaf(work) + pad[0] + pad[255];
}

KEEP unsigned red_root(void)
{
    return descend(red_leaf, LEVELS) + 1;
}

KEEP unsigned blue_root(void)
{
    return descend(blue_leaf, LEVELS) + 1;
}

KEEP unsigned blue_wide_root(void)
{
    volatile unsigned pad[24] = {0};
    return descend(blue_leaf, LEVELS) + pad[0];
}

static unsigned (*blue)(void);
static unsigned long rounds, one_in;

static int is_red(unsigned long round)
{
    return (one_in ? (unsigned long)random() % one_in : round % 2) != 0;
}

static void *dive_in_thread(__attribute__((unused)) void *unused)
{
    for (unsigned long round = rounds; round > 0; round--)
        (is_red(round) ? red_root : blue)();
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc < 4)
        return 2;
    blue = strcmp(argv[1], "twin") == 0 ? blue_root : blue_wide_root;
    rounds = strtoul(argv[2], NULL, 10);
    work = (unsigned)strtoul(argv[3], NULL, 10);
    one_in = argc > 4 ? strtoul(argv[4], NULL, 10) : 0;
    for (unsigned long round = argc > 5 ? 0 : rounds; round > 0; round--)
        (is_red(round) ? red_root : blue)();
    for (unsigned long left = argc > 5 ? strtoul(argv[5], NULL, 10) : 0; left > 0; left--) {
        pthread_t thread;
        pthread_create(&thread, NULL, dive_in_thread, NULL);
        pthread_join(thread, NULL);
    }
    return 0;
}
