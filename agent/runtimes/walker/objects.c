#include "agent/runtimes/walker/objects.h"

#include <errno.h>

#include "shared/base/log.h"

#define EMBED(name)                                                                       \
    __asm__(".pushsection .rodata\n.balign 8\n" #name "_start: .incbin \"" BPF_OBJECT_DIR \
            "/" #name ".bpf.o\"\n" #name "_end:\n.popsection");                           \
    __attribute__((visibility("hidden"))) extern const char name##_start[], name##_end[]

EMBED(peek);
EMBED(walker);

/* libbpf's warnings include the verifier's log, which has many lines. */
__attribute__((format(printf, 2, 0))) static int log_libbpf(enum libbpf_print_level level,
                                                            const char *format, va_list args)
{
    if (level != LIBBPF_WARN)
        return 0;
    AUTO_FREE char *text = string_vformat(format, args);
    char *rest = text;
    for (const char *line; (line = strsep(&rest, "\n"));)
        if (*line)
            log_debug("%s", line);
    return 0;
}

struct bpf_object *bpf_object_create(enum bpf_source source, struct error *err)
{
    libbpf_set_print(log_libbpf);
    const char *start = source == BPF_SOURCE_PEEK ? peek_start : walker_start;
    const char *end = source == BPF_SOURCE_PEEK ? peek_end : walker_end;
    struct bpf_object *object =
        bpf_object__open_mem(start, (uintptr_t)end - (uintptr_t)start, NULL);
    if (!object)
        error_errno(err, "reading the agent's BPF program");
    return object;
}

bool bpf_object_load_all(struct bpf_object *object, struct error *err)
{
    if (bpf_object__load(object) == 0)
        return true;
    if (errno == EPERM)
        return error_set(err, ERROR_SYSTEM,
                         "the agent may not load a BPF program; run it as root, or grant CAP_BPF "
                         "and CAP_PERFMON");
    return error_set(
        err, ERROR_SYSTEM,
        "the kernel refused the agent's BPF program (%s); it needs Linux 5.10 or later "
        "with CONFIG_BPF_EVENTS, and without lockdown=confidentiality",
        strerror(errno));
}
