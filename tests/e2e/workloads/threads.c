/* threads MS: has a thread "old" from the start. After a line on stdin it adds a thread "new" and a
 * process "child", and each of the three uses MS of CPU time. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "burn.h"

static pthread_barrier_t barrier;
static long work_ms;

DISTINCT static void *old_worker(void *unused)
{
    pthread_setname_np(pthread_self(), "old");
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return burn(work_ms) ? unused : &barrier;
}

DISTINCT static void *new_worker(void *name)
{
    pthread_setname_np(pthread_self(), name);
    return burn(work_ms) ? NULL : name;
}

int main(int argc, char **argv)
{
    pthread_t old, new;
    work_ms = atol(argv[argc - 1]);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&old, NULL, old_worker, NULL);
    pthread_barrier_wait(&barrier);
    fputs("ready\n", stderr);
    getchar();
    if (fork() == 0)
        _exit(new_worker("child") != NULL);
    pthread_barrier_wait(&barrier);
    pthread_create(&new, NULL, new_worker, "new");
    pthread_join(old, NULL);
    pthread_join(new, NULL);
    return wait(NULL) < 0;
}
