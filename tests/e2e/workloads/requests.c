/* requests thread|process COUNT US WIDTH STEADY_MS: serves COUNT requests, WIDTH at a time, each in
 * a new thread or process. A request uses US microseconds of CPU time, the first third in `parse`
 * and the rest in `render`. Meanwhile one long thread uses STEADY_MS in `steady`. It starts at a
 * line or the end of stdin, and prints the CPU nanoseconds of those three functions. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define DISTINCT __attribute__((noipa))

static struct {
    _Atomic long parse_ns, render_ns, steady_ns;
} * used;
static long request_ns, steady_ns;

static long thread_cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

DISTINCT static long work(long wanted_ns)
{
    long start_ns = thread_cpu_ns(), spent_ns = 0;
    for (; spent_ns < wanted_ns; spent_ns = thread_cpu_ns() - start_ns)
        for (int i = 0; i < 50000; i++)
            __asm__ volatile("");
    return spent_ns;
}

DISTINCT static void parse(void)
{
    used->parse_ns += work(request_ns / 3);
}

DISTINCT static void render(void)
{
    used->render_ns += work(request_ns / 3 * 2);
}

DISTINCT static void *steady(void *unused)
{
    used->steady_ns += work(steady_ns);
    return unused;
}

DISTINCT static void *serve(void *unused)
{
    parse();
    render();
    return unused;
}

static void serve_in_threads(int width)
{
    pthread_t threads[width];
    for (int i = 0; i < width; i++)
        pthread_create(&threads[i], NULL, serve, NULL);
    for (int i = 0; i < width; i++)
        pthread_join(threads[i], NULL);
}

static void serve_in_processes(int width)
{
    for (int i = 0; i < width; i++)
        if (fork() == 0)
            _exit(serve(NULL) != NULL);
    while (wait(NULL) > 0)
        ;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        return 2;
    int count = atoi(argv[2]), width = atoi(argv[4]);
    request_ns = atol(argv[3]) * 1000;
    steady_ns = atol(argv[5]) * 1000000;
    used = mmap(NULL, sizeof *used, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    fputs("ready\n", stderr);
    getchar();
    pthread_t steady_thread;
    pthread_create(&steady_thread, NULL, steady, NULL);
    for (int served = 0; served < count; served += width)
        (strcmp(argv[1], "thread") == 0 ? serve_in_threads : serve_in_processes)(width);
    pthread_join(steady_thread, NULL);
    printf("%ld %ld %ld\n", used->parse_ns, used->render_ns, used->steady_ns);
    return 0;
}
