/* waits SECONDS: the main thread computes for 50% of that time, sleeps for 30%, and waits for a
 * lock that the thread "holder" has for 20%. It prints the nanoseconds that each really took. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define NOINLINE __attribute__((noipa))
#define MS 1000000LL

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t may_lock, has_locked;
static volatile long long unlock_ns;

static long long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static void sleep_until(long long ns)
{
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                    &(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL);
}

static void *hold_lock(void *unused)
{
    pthread_setname_np(pthread_self(), "holder");
    while (sem_wait(&may_lock) == 0) {
        pthread_mutex_lock(&lock);
        sem_post(&has_locked);
        sleep_until(unlock_ns);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

/* These three return the time at which they ended. */
NOINLINE long long compute(long long until_ns)
{
    while (now_ns() < until_ns)
        for (volatile int i = 0; i < 20000; i++)
            continue;
    return now_ns();
}

NOINLINE long long nap(long long until_ns)
{
    sleep_until(until_ns);
    return now_ns();
}

NOINLINE long long wait_for_lock(void)
{
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    return now_ns();
}

int main(int argc, char **argv)
{
    long long start_ns = now_ns(), nap_ns = 0, lock_ns = 0, time_ns = start_ns;
    long long end_ns = start_ns + (long long)((argc > 1 ? atof(argv[1]) : 1) * 1000) * MS;
    sem_init(&may_lock, 0, 0);
    sem_init(&has_locked, 0, 0);
    pthread_t holder;
    pthread_create(&holder, NULL, hold_lock, NULL);
    for (long long round_ns = start_ns; round_ns < end_ns; round_ns += 100 * MS) {
        unlock_ns = round_ns + 100 * MS;
        sem_post(&may_lock);
        long long computed_ns = compute(round_ns + 50 * MS);
        nap_ns += nap(round_ns + 80 * MS) - computed_ns;
        sem_wait(&has_locked);
        long long asked_ns = now_ns();
        time_ns = wait_for_lock();
        lock_ns += time_ns - asked_ns;
    }
    printf("total %lld\nnap %lld\nwait_for_lock %lld\n", time_ns - start_ns, nap_ns, lock_ns);
    return 0;
}
