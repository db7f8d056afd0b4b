/* contexts main|cold|thread|signal|coroutine: burns CPU time in a callback of qsort, from there. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "burn.h"

static volatile unsigned sink;

DISTINCT static int compare(const void *left, const void *right)
{
    sink = burn(200);
    return *(const int *)left - *(const int *)right;
}

DISTINCT static void work(void)
{
    int pair[] = {2, 1};
    qsort(pair, 2, sizeof *pair, compare);
    sink = (unsigned)pair[0];
}

DISTINCT static void *in_thread(void *argument)
{
    work();
    return argument;
}

DISTINCT static void on_signal(int number)
{
    work();
    sink = (unsigned)number;
}

DISTINCT __attribute__((cold)) static void complain(void)
{
    sink++;
}

DISTINCT static void split(int is_rare)
{
    if (is_rare) {
        complain();
        work();
    }
    sink++;
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "main";
    pthread_t thread;
    split(strcmp(mode, "cold") == 0);
    if (strcmp(mode, "main") == 0)
        work();
    if (strcmp(mode, "thread") == 0 && pthread_create(&thread, NULL, in_thread, NULL) == 0)
        pthread_join(thread, NULL);
    if (strcmp(mode, "signal") == 0 && signal(SIGUSR1, on_signal) != SIG_ERR)
        raise(SIGUSR1);
#ifdef __GLIBC__
    static ucontext_t home, coroutine;
    static char stack[1 << 16];
    if (strcmp(mode, "coroutine") == 0 && getcontext(&coroutine) == 0) {
        coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        coroutine.uc_link = &home;
        makecontext(&coroutine, work, 0);
        swapcontext(&home, &coroutine);
    }
#endif
    return 0;
}
