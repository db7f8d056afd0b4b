/* Spins beneath a frame with pages that are never touched, in the main thread and in another. */
#include <pthread.h>
#include <time.h>

__attribute__((noipa)) static void spin(char *buffer)
{
    struct timespec used = {0};
    for (; used.tv_sec < 2; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used))
        for (volatile int i = 0; i < 1000000; i++)
            buffer[0]++;
}

__attribute__((noipa)) static void *with_buffer(void *result)
{
    char buffer[40000];
    buffer[0] = 0;
    spin(buffer);
    return result;
}

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, with_buffer, NULL);
    with_buffer(NULL);
    return pthread_join(thread, NULL);
}
