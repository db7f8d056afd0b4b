/* moved LIBRARY TARGET EXTENT HOW [fork|wait]: replaces the memory that holds some code, and then
 * spends 150 ms in that code under the thread name "burn". LIBRARY is this file, built with
 * -DLIBRARY. Each of the two replaces the other's code.
 *
 *   TARGET  program or library
 *   EXTENT  whole, or part for only the pages of the busy functions
 *   HOW     mremap, fixed, unprotected, memfd, deleted or hugetlb for a copy of the code;
 *           other for different code; unloaded for different code after a dlclose;
 *           silent for a copy, and silently-other for different code, by mremap alone
 *   fork    does the work in a child
 *   wait    logs "moved" and reads a byte before the work */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef PAGE
#define PAGE 4096
#endif
#define DISTINCT __attribute__((noipa, no_reorder))
#define ON_NEW_PAGE __attribute__((aligned(PAGE)))
#define RX (PROT_READ | PROT_EXEC)
#define RWX (RX | PROT_WRITE)

typedef unsigned work(unsigned);

struct module {
    char *start, *end, *part_start, *part_end;
    work *outer;
    int (*replace)(char *start, size_t size, const char *how);
};

DISTINCT ON_NEW_PAGE static unsigned inner(unsigned n)
{
    unsigned x = n;
    while (n--)
        x = x * x + n;
    return x;
}

DISTINCT static unsigned outer(unsigned n)
{
    return inner(n) + 1;
}

/* This needs no relocation, so a copy of it runs anywhere. */
DISTINCT ON_NEW_PAGE static unsigned generated(unsigned n)
{
    unsigned x = 1;
    while (n--)
        x = (x ^ n) * 31;
    return x;
}

static int replace(char *start, size_t size, const char *how)
{
    int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
    char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, anonymous, -1, 0);
    if (!strcmp(how, "other") || !strcmp(how, "unloaded"))
        return mmap(start, size, RWX, anonymous | MAP_FIXED, -1, 0) != start;
    memcpy(copy, start, size);
    if (!strcmp(how, "silently-other"))
        memcpy(copy, generated, 128);
    if (!strncmp(how, "silent", 6))
        return mprotect(copy, size, RX) ||
               mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start;
    if (!strcmp(how, "mremap"))
        return mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start ||
               mprotect(start, size, RX);
    if (!strcmp(how, "memfd") || !strcmp(how, "deleted")) {
        int fd = *how == 'm' ? memfd_create("text", 0) : open(".", O_TMPFILE | O_RDWR, 0700);
        return write(fd, copy, size) != (ssize_t)size ||
               mmap(start, size, RX, MAP_PRIVATE | MAP_FIXED, fd, 0) != start;
    }
    int huge = strcmp(how, "hugetlb") ? 0 : MAP_HUGETLB;
    if (mmap(start, size, RWX, anonymous | MAP_FIXED | huge, -1, 0) != start)
        return 1;
    madvise(start, size, MADV_HUGEPAGE);
    usleep(20000); /* Lets the agent see the memory while it is empty. */
    memcpy(start, copy, size);
    return strcmp(how, "unprotected") && mprotect(start, size, RX);
}

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static struct module describe(void)
{
    struct module module = {NULL, NULL, (char *)inner, (char *)generated, outer, replace};
    const ElfW(Phdr) *segment = (const void *)((char *)&__ehdr_start + __ehdr_start.e_phoff);
    char *base = __ehdr_start.e_type == ET_DYN ? (char *)&__ehdr_start : NULL;
    for (int i = 0; i < __ehdr_start.e_phnum; i++, segment++) {
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
            continue;
        module.start = module.start ?: base + (segment->p_vaddr & -4096);
        module.end = base + ((segment->p_vaddr + segment->p_memsz + 4095) & -4096);
    }
    return module;
}

#ifdef LIBRARY
struct module (*describe_library)(void) = describe;
#else
static void burn(work *function)
{
    prctl(PR_SET_NAME, "burn");
    for (clock_t end = clock() + CLOCKS_PER_SEC * 15 / 100; clock() < end;)
        function(1000000);
    prctl(PR_SET_NAME, "done");
}

int main(int argc, char **argv)
{
    void *handle = argc >= 5 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!handle)
        return 2;
    struct module program = describe();
    struct module library = (*(struct module(**)(void))dlsym(handle, "describe_library"))();
    int is_program = !strcmp(argv[2], "program"), is_part = !strcmp(argv[3], "part");
    struct module target = is_program ? program : library, mover = is_program ? library : program;
    char *start = is_part ? target.part_start : target.start;
    char *end = is_part ? target.part_end : target.end;
    const char *how = argv[4], *then = argc > 5 ? argv[5] : "";
    if (!strcmp(how, "unloaded"))
        dlclose(handle);
    if (mover.replace(start, (size_t)(end - start), how))
        return 1;
    if (!strcmp(how, "other") || !strcmp(how, "unloaded"))
        target.outer = memcpy(target.part_start, generated, 128);
    if (!strcmp(how, "silently-other"))
        target.outer = (work *)start;
    if (!strcmp(then, "wait") && (fputs("moved\n", stderr) < 0 || getchar() < 0))
        return 1;
    if (!strcmp(then, "fork") && fork() > 0)
        return wait(NULL) < 0;
    burn(target.outer);
    return 0;
}
#endif
