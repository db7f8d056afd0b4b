/* A JIT in miniature, for x86-64. For each argument it generates a loop at one and the same
 * address, describes it under that name, names its thread likewise, and runs it.
 *
 * usage: jit map|late|dump NAME...
 * `map` appends to /tmp/perf-PID.map before running, `late` after, and `dump` writes a jitdump. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* push %rbp; mov %rsp,%rbp; 1: imul %eax,%eax; dec %edi; jnz 1b; pop %rbp; ret */
static const uint8_t loop[] = {0x55, 0x48, 0x89, 0xe5, 0x0f, 0xaf, 0xc0,
                               0xff, 0xcf, 0x75, 0xf9, 0x5d, 0xc3};

static void append_to_map(const void *code, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    if (map) {
        fprintf(map, "%lx %zx %s\n", (unsigned long)code, sizeof loop, name);
        fclose(map);
    }
}

static FILE *start_dump(void)
{
    char path[64];
    snprintf(path, sizeof path, "jit-%d.dump", getpid());
    FILE *dump = fopen(path, "w+");
    uint32_t header[10] = {0x4a695444, 1, sizeof header, 62, 0, (uint32_t)getpid()};
    if (!dump || fwrite(header, sizeof header, 1, dump) != 1 || fflush(dump) ||
        mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0) == MAP_FAILED)
        _exit(1);
    return dump;
}

static void append_to_dump(FILE *dump, const void *code, const char *name)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t record[7] = {(sizeof record + strlen(name) + 1 + sizeof loop) << 32,
                          (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec,
                          0,
                          (uint64_t)code,
                          (uint64_t)code,
                          sizeof loop};
    fwrite(record, sizeof record, 1, dump);
    fwrite(name, strlen(name) + 1, 1, dump);
    fwrite(loop, sizeof loop, 1, dump);
    fflush(dump);
}

int main(int argc, char **argv)
{
    void *code =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FILE *dump = strcmp(argv[1], "dump") == 0 ? start_dump() : NULL;
    for (int i = 2; i < argc; i++) {
        memcpy(code, loop, sizeof loop);
        if (dump)
            append_to_dump(dump, code, argv[i]);
        else if (strcmp(argv[1], "map") == 0)
            append_to_map(code, argv[i]);
        prctl(PR_SET_NAME, argv[i]);
        ((void (*)(unsigned))code)(600000000);
        if (strcmp(argv[1], "late") == 0)
            append_to_map(code, argv[i]);
    }
    return 0;
}
