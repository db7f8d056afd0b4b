/* Reads a line from stdin, and works with the frame pointer register pointing to a linked list of
 * its words. To the kernel's walk the list looks like frame records, and the words like callers. */
#include <stdio.h>
#include <string.h>

#include "burn.h"

static struct node {
    const struct node *next;
    char word[8];
} list[6];

DISTINCT static unsigned keep_secret(void)
{
    char secret[128] = "";
    if (!fgets(secret, sizeof secret, stdin))
        return 0;
    for (size_t i = 0; i < sizeof list / sizeof *list; i++) {
        list[i].next = i > 0 ? &list[i - 1] : NULL;
        memcpy(list[i].word, secret + i * sizeof list->word, sizeof list->word);
    }
    for (long end = thread_cpu_ms() + 200; thread_cpu_ms() < end;)
        __asm__ volatile("mov %0, %%rbp; mov $1000000, %%ecx; 1: dec %%ecx; jnz 1b"
                         :
                         : "r"(&list[5])
                         : "rbp", "rcx", "memory");
    return (unsigned)puts(secret);
}

int main(void)
{
    return keep_secret() == 0;
}
