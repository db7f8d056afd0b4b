/* The known workload of tests/slow/systemd.
 *
 *   mill serve MS          at each SIGUSR1, uses MS of CPU time in its library and half as much in
 *                          the kernel, and prints a line. Another thread only waits.
 *   mill hash NAME MS      has the kernel compute that hash, in a thread of that name.
 *   mill tally NAME COUNT  calls getsid that many times, in a thread of that name. */
#include <fcntl.h>
#include <linux/if_alg.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "burn.h"

unsigned grind(long ms);

static char block[1 << 20];
static volatile long sink; /* Storing to it prevents tail calls. */

DISTINCT static void doze(void)
{
    sink = pause();
}

DISTINCT static void *watchman(void *unused)
{
    prctl(PR_SET_NAME, "watchman");
    doze();
    sink = 0;
    return unused;
}

DISTINCT static void fetch(long ms)
{
    int zero = open("/dev/zero", O_RDONLY);
    for (long end = thread_cpu_ms() + ms; thread_cpu_ms() < end;)
        sink = read(zero, block, sizeof block);
    sink = close(zero);
}

DISTINCT static void serve(long ms)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    pthread_t thread;
    pthread_create(&thread, NULL, watchman, NULL);
    setlinebuf(stdout);
    puts("ready");
    for (int number; sigwait(&signals, &number) == 0; puts("done")) {
        sink = grind(ms);
        fetch(ms / 2);
    }
}

DISTINCT static void hash(const char *name, long ms)
{
    struct sockaddr_alg address = {.salg_family = AF_ALG, .salg_type = "hash"};
    snprintf((char *)address.salg_name, sizeof address.salg_name, "%s", name);
    int algorithm = socket(AF_ALG, SOCK_SEQPACKET, 0);
    if (bind(algorithm, (struct sockaddr *)&address, sizeof address) != 0)
        exit(1);
    int operation = accept(algorithm, NULL, NULL);
    prctl(PR_SET_NAME, name);
    for (long end = thread_cpu_ms() + ms; thread_cpu_ms() < end;)
        sink = write(operation, block, sizeof block);
}

DISTINCT static void tally(const char *name, long count)
{
    prctl(PR_SET_NAME, name);
    for (long i = 0; i < count; i++) {
        sink = getsid(0);
        usleep(10000);
    }
}

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "serve") == 0)
        serve(atol(argv[2]));
    else if (argc == 4 && strcmp(argv[1], "hash") == 0)
        hash(argv[2], atol(argv[3]));
    else if (argc == 4 && strcmp(argv[1], "tally") == 0)
        tally(argv[2], atol(argv[3]));
    else
        return 2;
    return 0;
}
