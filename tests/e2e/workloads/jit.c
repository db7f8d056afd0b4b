/* A JIT in miniature, for x86-64. For each argument it generates a loop at one and the same
 * address, describes it under that name, names its thread likewise, and runs it.
 *
 * usage: jit map|late|dump|frameless NAME...
 * `map` appends to /tmp/perf-PID.map before running. `late` does so after running, and after its
 * standard input has ended. `dump` writes a jitdump, and `frameless` adds lines and an unwind table
 * to that, for code that keeps no frame pointer. */
#include <fcntl.h>
#include <stdbool.h>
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

/* push %rbp; push %rax; mov %edi,%ebp; 1: imul %eax,%eax; dec %ebp; jnz 1b; pop; pop; ret */
static const uint8_t frameless[] = {0x55, 0x50, 0x89, 0xfd, 0x0f, 0xaf, 0xc0,
                                    0xff, 0xcd, 0x75, 0xf9, 0x58, 0x5d, 0xc3};
/* clang-format off */
static const uint8_t eh_frame[] = {
    20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, /* The CIE's header. */
    0x0c, 7, 8, 0x90, 1, 0, 0,                                     /* The rules on entry. */
    28, 0, 0, 0, 28, 0, 0, 0, 0xd0, 0xff, 0xff, 0xff, sizeof frameless, 0, 0, 0, 0, /* The FDE's. */
    0x41, 0x0e, 16, 0x86, 2, 0x41, 0x0e, 24,                       /* The two pushes. */
    0x4a, 0x0e, 16, 0x41, 0x0e, 8, 0,                              /* The two pops. */
};
/* clang-format on */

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

static void write_prefix(FILE *dump, uint32_t id, size_t body_bytes)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t prefix[2] = {id | (sizeof prefix + body_bytes) << 32,
                          (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec};
    fwrite(prefix, sizeof prefix, 1, dump);
}

/* The function starts on line 11 of mill.toy, and its loop is on line 12. */
static void describe_frameless(FILE *dump, uint64_t code)
{
    static const char file[] = "mill.toy";
    write_prefix(dump, 2, 16 + 2 * (16 + sizeof file));
    fwrite((uint64_t[]){code, 2}, 16, 1, dump);
    for (uint64_t i = 0; i < 2; i++) {
        fwrite((uint64_t[]){code + 4 * i, 11 + i}, 16, 1, dump);
        fwrite(file, sizeof file, 1, dump);
    }
    write_prefix(dump, 4, 24 + sizeof eh_frame);
    fwrite((uint64_t[]){sizeof eh_frame, 0, 0}, 24, 1, dump);
    fwrite(eh_frame, sizeof eh_frame, 1, dump);
}

static void append_to_dump(FILE *dump, const void *code, size_t size, const char *name)
{
    uint64_t fields[5] = {0, (uint64_t)code, (uint64_t)code, size};
    write_prefix(dump, 0, sizeof fields + strlen(name) + 1 + size);
    fwrite(fields, sizeof fields, 1, dump);
    fwrite(name, strlen(name) + 1, 1, dump);
    fwrite(code, size, 1, dump);
    fflush(dump);
}

int main(int argc, char **argv)
{
    void *code =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool is_frameless = strcmp(argv[1], "frameless") == 0;
    FILE *dump = is_frameless || strcmp(argv[1], "dump") == 0 ? start_dump() : NULL;
    size_t size = is_frameless ? sizeof frameless : sizeof loop;
    for (int i = 2; i < argc; i++) {
        memcpy(code, is_frameless ? frameless : loop, size);
        if (is_frameless)
            describe_frameless(dump, (uint64_t)code);
        if (dump)
            append_to_dump(dump, code, size, argv[i]);
        else if (strcmp(argv[1], "map") == 0)
            append_to_map(code, argv[i]);
        prctl(PR_SET_NAME, argv[i]);
        ((void (*)(unsigned))code)(600000000);
        if (strcmp(argv[1], "late") == 0) {
            getchar();
            append_to_map(code, argv[i]);
        }
    }
    return 0;
}
