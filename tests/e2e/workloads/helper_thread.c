/* A library that starts a busy thread in the program that loads it, as a resolver or gRPC does. */
#define _GNU_SOURCE
#include <pthread.h>

static void *spin(void *unused)
{
    pthread_setname_np(pthread_self(), "helper");
    for (volatile unsigned n = 0;; n++)
        ;
    return unused;
}

__attribute__((constructor)) static void start(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
}
