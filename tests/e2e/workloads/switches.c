/* switches MODE SECONDS: leaves the CPU in one of several ways, and prints lines of a name and the
 * nanoseconds that the main thread measured for it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
#define MS 1000000LL

static int questions[2], answers[2];

static long long read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static long long now_ns(void)
{
    return read_ns(CLOCK_MONOTONIC);
}

static void start_on_this_cpu(void *(*function)(void *))
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    pthread_t thread;
    pthread_create(&thread, NULL, function, NULL);
    pthread_setname_np(thread, "other");
}

/* Such a thread never takes the CPU from another by waking up. */
static void be_patient(void)
{
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
}

/* These return the time that they took. */
NOINLINE long long doze(long long ms)
{
    long long start_ns = now_ns();
    usleep(ms * 1000);
    return now_ns() - start_ns;
}

NOINLINE long long wait_for_vfork(void)
{
    long long start_ns = now_ns();
    if (vfork() == 0) { /* The parent's wait is uninterruptible, like one for a disk. */
        usleep(50000);
        _exit(0);
    }
    return now_ns() - start_ns;
}

#define DEFINE_ASK(name)                                                              \
    NOINLINE int name(void)                                                           \
    {                                                                                 \
        char byte = 0;                                                                \
        return write(questions[1], &byte, 1) == 1 && read(answers[0], &byte, 1) == 1; \
    }
DEFINE_ASK(ask_first)
DEFINE_ASK(ask_second)

static void *answer(void *unused)
{
    for (char byte; read(questions[0], &byte, 1) == 1 && write(answers[1], &byte, 1) == 1;)
        continue;
    return unused;
}

static void *spin(void *unused)
{
    for (volatile int forever = 1; forever;)
        continue;
    return unused;
}

/* Two kinds of very short wait take turns, and now and then there is a long one. */
static void ping_pong(long long end_ns)
{
    if (pipe(questions) != 0 || pipe(answers) != 0)
        exit(1);
    be_patient();
    start_on_this_cpu(answer);
    long long doze_ns = 0, rounds = 0;
    while (now_ns() < end_ns) {
        for (long long pause_ns = now_ns() + 400 * MS; now_ns() < pause_ns;)
            rounds += ask_first() + ask_second();
        doze_ns += doze(100);
    }
    printf("doze %lld\nrounds %lld\n", doze_ns, rounds);
}

/* The scheduler's own figure for the time spent waiting for a CPU, or 0 if it has none. */
static long long read_queued_ns(void)
{
    long long queued_ns = 0;
    FILE *counts = fopen("/proc/thread-self/schedstat", "r");
    return counts && fscanf(counts, "%*d %lld", &queued_ns) == 1 ? queued_ns : 0;
}

static void crowd(long long end_ns)
{
    long long start_queued_ns = read_queued_ns();
    be_patient();
    start_on_this_cpu(spin);
    while (now_ns() < end_ns) {
        doze(2);
        for (long long pause_ns = now_ns() + 3 * MS; now_ns() < pause_ns;)
            continue;
    }
    printf("queued %lld\n", read_queued_ns() - start_queued_ns);
}

static void block(long long end_ns)
{
    long long vfork_ns = 0;
    while (now_ns() < end_ns) {
        vfork_ns += wait_for_vfork();
        wait(NULL);
    }
    printf("wait_for_vfork %lld\n", vfork_ns);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    long long start_ns = now_ns(), start_cpu_ns = read_ns(CLOCK_THREAD_CPUTIME_ID);
    long long ms = (long long)(atof(argv[2]) * 1000);
    if (strcmp(argv[1], "ping-pong") == 0)
        ping_pong(start_ns + ms * MS);
    else if (strcmp(argv[1], "crowd") == 0)
        crowd(start_ns + ms * MS);
    else if (strcmp(argv[1], "block") == 0)
        block(start_ns + ms * MS);
    else
        doze(ms);
    long long total_ns = now_ns() - start_ns;
    printf("total %lld\noff %lld\n", total_ns,
           total_ns - (read_ns(CLOCK_THREAD_CPUTIME_ID) - start_cpu_ns));
    return 0;
}
