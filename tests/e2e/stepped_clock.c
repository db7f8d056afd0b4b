/* A library for LD_PRELOAD that lets a test move a collector's clocks forward in steps.
 *
 * The wall clock and the monotonic clocks move together, so the collector sees time pass and not a
 * clock that jumps. libfaketime cannot do this job: it leaves pthread_cond_clockwait alone, and at
 * ten thousand times the speed the collector's timeouts would last a millisecond.
 *
 * $STEPPED_CLOCK names a file that holds a `struct shared`. stepped_clock.py is the other side. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_S INT64_C(1000000000)

enum {
    POLL_NS = 2000000,   /* A waiting thread notices a step within this time. */
    IDLE_NS = 100000000, /* The writer has nothing to do if it means to wait this long. */
};

static struct shared {
    _Atomic int64_t offset_ns; /* The test writes this. */
    _Atomic int64_t seen_ns;   /* The offset when the store's writer last read a clock. */
    _Atomic int64_t idle_ns;   /* The offset when it last had nothing to do. */
} * shared;

static int (*real_gettime)(clockid_t, struct timespec *);
static int (*real_clockwait)(pthread_cond_t *, pthread_mutex_t *, clockid_t,
                             const struct timespec *);
static _Thread_local int is_writer;

/* Another library's constructor may read a clock before this one has run. */
__attribute__((constructor)) static void attach(void)
{
    if (shared)
        return;
    real_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    real_clockwait = dlsym(RTLD_NEXT, "pthread_cond_clockwait");
    const char *path = getenv("STEPPED_CLOCK");
    int fd = path ? open(path, O_RDWR) : -1;
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED)
        abort();
    close(fd);
    unsetenv("LD_PRELOAD"); /* The sandboxed inspectors stay on the real clock. */
}

static int64_t real_ns(clockid_t clock)
{
    struct timespec now;
    real_gettime(clock, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static struct timespec timespec_of(int64_t ns)
{
    return (struct timespec){ns / NS_PER_S, ns % NS_PER_S};
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    attach();
    if (clock < 0 || clock == CLOCK_PROCESS_CPUTIME_ID || clock == CLOCK_THREAD_CPUTIME_ID)
        return real_gettime(clock, now);
    int64_t offset_ns = shared->offset_ns;
    if (is_writer)
        shared->seen_ns = offset_ns;
    *now = timespec_of(real_ns(clock) + offset_ns);
    return 0;
}

int gettimeofday(struct timeval *now, void *zone)
{
    (void)zone;
    struct timespec precise;
    clock_gettime(CLOCK_REALTIME, &precise);
    *now = (struct timeval){precise.tv_sec, precise.tv_nsec / 1000};
    return 0;
}

time_t time(time_t *out)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? *out = now.tv_sec : now.tv_sec;
}

/* The collector tells from the uptime how long it was stopped. */
int sysinfo(struct sysinfo *info)
{
    attach();
    int status = (int)syscall(SYS_sysinfo, info);
    info->uptime += shared->offset_ns / NS_PER_S;
    return status;
}

/* Waits for POLL_NS at most, and then returns as if from a spurious wake-up. */
int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
                           const struct timespec *deadline)
{
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    is_writer = strcmp(thread, "store") == 0;

    int64_t offset_ns = shared->offset_ns, now_ns = real_ns(clock);
    double left_ns =
        (double)deadline->tv_sec * 1e9 + (double)(deadline->tv_nsec - now_ns - offset_ns);
    if (is_writer && left_ns >= IDLE_NS)
        shared->seen_ns = shared->idle_ns = offset_ns;
    if (left_ns <= 0)
        return ETIMEDOUT;
    struct timespec until = timespec_of(now_ns + (left_ns < POLL_NS ? (int64_t)left_ns : POLL_NS));
    int status = real_clockwait(condition, mutex, clock, &until);
    return status == ETIMEDOUT ? 0 : status;
}
