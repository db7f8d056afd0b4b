/* Usage: thread_local_reader [LIBRARY]
 * Reads the variable of thread_local_owner.c as the agent would, in a library that it loads or else
 * in itself. Prints the access model and what three threads read: two set it, and one does not. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "agent/runtimes/image.h"
#include "agent/runtimes/thread_local_read.h"

static struct thread_local_variable found;
static uint64_t load_bias;
static void (*set)(long);

WALK_INLINE bool walk_copy(uint64_t runtime_addr, void *out, uint32_t size)
{
    memcpy(out, (const void *)runtime_addr, size);
    return true;
}

static void *set_and_print(void *value)
{
    if (value)
        set((long)value);
    struct walk walk = {.target.load_bias = load_bias, .thread_pointer = (uint64_t)pthread_self()};
    printf(" %d", (int)walk_thread_local(&walk, &found));
    return NULL;
}

int main(int argc, char **argv)
{
    set = dlsym(dlopen(argv[1], RTLD_NOW), "set_variable");
    int fd = open(argv[argc - 1], O_RDONLY);
    struct image image = {0};
    struct file_part file = {.fd = fd, .size = (uint64_t)lseek(fd, 0, SEEK_END)};
    if (!set || !image_read_headers(&image, file) ||
        !thread_local_find(&image, "get_variable", &found))
        return 1;
    load_bias = (uint64_t)set - image_address(&image, "set_variable");
    printf("%u", found.model);
    set_and_print((void *)7);
    for (long value = 8; value >= 0; value -= 8) {
        pthread_t thread;
        pthread_create(&thread, NULL, set_and_print, (void *)value);
        pthread_join(thread, NULL);
    }
}
