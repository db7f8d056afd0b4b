/* detours KIND: spends its time where control does not simply call and return, so that samples fall
 * on every instruction of those paths. */
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define DISTINCT __attribute__((noipa))

static volatile unsigned sink;
static jmp_buf landing;

DISTINCT static void work(int count)
{
    while (count-- > 0)
        sink++;
}

DISTINCT static void on_signal(int number)
{
    work(500);
    sink += (unsigned)number;
}

DISTINCT static void signals(void)
{
    signal(SIGUSR1, on_signal);
    sink += (unsigned)raise(SIGUSR1);
}

/* A timer interrupts the program at any instruction. */
DISTINCT static void timers(void)
{
    signal(SIGALRM, on_signal);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, NULL);
    for (int i = 0; i < 10000; i++)
        sink += (unsigned)strtod("1.5", NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

DISTINCT static void leap(void)
{
    longjmp(landing, 1);
}

DISTINCT static void jumps(void)
{
    if (setjmp(landing) == 0)
        leap();
    sink++;
}

DISTINCT static void libraries(void)
{
    void *library = dlopen("libm.so.6", RTLD_NOW);
    sink += library && dlsym(library, "cos") && dlclose(library) == 0;
}

DISTINCT static void *in_thread(void *argument)
{
    work(500);
    pthread_exit(argument);
}

DISTINCT static void threads(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, in_thread, NULL) == 0)
        sink += (unsigned)pthread_join(thread, NULL);
}

DISTINCT static void processes(void)
{
    pid_t child;
    sink += (unsigned)posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, NULL);
    if (fork() == 0)
        _exit(0);
    if (vfork() == 0)
        _exit(0);
    while (wait(NULL) > 0)
        sink++;
}

DISTINCT static void clocks(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    sink += (unsigned)(now.tv_nsec + time(NULL));
}

#ifdef __GLIBC__
static ucontext_t home, coroutine;

DISTINCT static void in_coroutine(void)
{
    work(100);
    sink += (unsigned)swapcontext(&coroutine, &home);
}

DISTINCT static void contexts(void)
{
    static char stack[1 << 16];
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &home;
    makecontext(&coroutine, in_coroutine, 0);
    sink += (unsigned)swapcontext(&home, &coroutine);
    sink += (unsigned)swapcontext(&home, &coroutine);
}
#endif

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } kinds[] = {
        {"signals", signals},     {"timers", timers},       {"jumps", jumps},
        {"clocks", clocks},       {"libraries", libraries}, {"threads", threads},
        {"processes", processes},
#ifdef __GLIBC__
        {"contexts", contexts},
#endif
    };
    for (size_t i = 0; argc == 2 && i < sizeof kinds / sizeof *kinds; i++)
        while (strcmp(argv[1], kinds[i].name) == 0)
            kinds[i].run();
    return 2;
}
