/* shop PARSE VALIDATE COMPACT LOCK: a service that works in rounds of 100 ms until it is ended. The
 * arguments are the milliseconds of CPU a round in three functions, and of waiting for a lock. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

#define DISTINCT __attribute__((noipa))

enum {
    ROUND_MS = 100,
    NS_PER_MS = 1000000,
};

static pthread_mutex_t inventory = PTHREAD_MUTEX_INITIALIZER;
static sem_t may_lock, has_locked;
static long lock_ms;

static long long now_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000LL * NS_PER_MS + now.tv_nsec;
}

/* A macro, so that the time is the caller's own. */
#define WORK(ms)                                                           \
    for (long long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + (ms)*NS_PER_MS; \
         now_ns(CLOCK_THREAD_CPUTIME_ID) < end;)                           \
        for (volatile int i = 0; i < 50000; i++)                           \
            continue;

DISTINCT static void parse(long ms){WORK(ms)}

DISTINCT static void validate(long ms){WORK(ms)}

DISTINCT static void compact(long ms)
{
    WORK(ms)
}

static void pause_ns(long long ns)
{
    if (ns > 0)
        nanosleep(&(struct timespec){0, ns}, NULL);
}

static void *restock(void *unused)
{
    while (sem_wait(&may_lock) == 0) {
        pthread_mutex_lock(&inventory);
        sem_post(&has_locked);
        pause_ns(lock_ms * NS_PER_MS);
        pthread_mutex_unlock(&inventory);
    }
    return unused;
}

DISTINCT static int lock_inventory(void)
{
    return pthread_mutex_lock(&inventory) + pthread_mutex_unlock(&inventory);
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    lock_ms = atol(argv[4]);
    sem_init(&may_lock, 0, 0);
    sem_init(&has_locked, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, restock, NULL);
    for (long long end_ns = now_ns(CLOCK_MONOTONIC);;) {
        end_ns += (long long)ROUND_MS * NS_PER_MS;
        parse(atol(argv[1]));
        validate(atol(argv[2]));
        compact(atol(argv[3]));
        sem_post(&may_lock);
        sem_wait(&has_locked);
        lock_inventory();
        pause_ns(end_ns - now_ns(CLOCK_MONOTONIC));
    }
}
