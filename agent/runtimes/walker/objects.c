#include "agent/runtimes/walker/objects.h"

#include <errno.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/process/capabilities.h"
#include "shared/base/log.h"

#define HOST_USER_NAMESPACE_INODE 0xeffffffdU /* The kernel's PROC_USER_INIT_INO. */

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

static bool is_in_user_namespace(void)
{
    struct stat namespace;
    return stat("/proc/self/ns/user", &namespace) == 0 &&
           namespace.st_ino != HOST_USER_NAMESPACE_INODE;
}

/* The kernel answers an unknown command with EINVAL, so any other answer comes from a filter. */
static bool is_filtered(void)
{
    return prctl(PR_GET_SECCOMP) == SECCOMP_MODE_FILTER && syscall(SYS_bpf, -1, NULL, 0) != 0 &&
           errno != EINVAL;
}

static bool limits_locked_memory(void)
{
    struct rlimit locked;
    return getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY;
}

/* The kernel gives EPERM for several causes, which have different remedies. */
static bool explain_refusal(int cause, struct error *err)
{
    bool is_admin = capability_is_held(CAP_SYS_ADMIN);
    bool lacks_bpf = !is_admin && !capability_is_held(CAP_BPF);
    bool lacks_perfmon = !is_admin && !capability_is_held(CAP_PERFMON);
    const char *refusal = "the agent may not load a BPF program";
    if (!capability_exists(CAP_BPF))
        return error_set(err, ERROR_SYSTEM, NEEDS_NEWER_KERNEL);
    if (is_in_user_namespace())
        return error_set(err, ERROR_SYSTEM,
                         "%s inside a user namespace; run it outside, as root or with CAP_BPF and "
                         "CAP_PERFMON",
                         refusal);
    if (lacks_bpf || lacks_perfmon)
        return error_set(err, ERROR_SYSTEM, "%s; run it as root, or grant %s%s%s", refusal,
                         lacks_bpf ? "CAP_BPF" : "", lacks_bpf && lacks_perfmon ? " and " : "",
                         lacks_perfmon ? "CAP_PERFMON" : "");
    if (is_filtered())
        return error_set(err, ERROR_SYSTEM,
                         "%s; allow the system call bpf in its seccomp profile or its unit's "
                         "SystemCallFilter",
                         refusal);
    if (cause == EPERM && limits_locked_memory())
        return error_set(err, ERROR_SYSTEM,
                         "%s; on Linux 5.10, raise 'ulimit -l' or grant CAP_SYS_RESOURCE, and "
                         "otherwise allow BPF in the host's security policy",
                         refusal);
    return error_set(
        err, ERROR_SYSTEM,
        "the kernel refused the agent's BPF program (%s); it needs Linux 5.10 or later "
        "with CONFIG_BPF_EVENTS, and neither lockdown=confidentiality nor a security "
        "policy against BPF",
        strerror(cause));
}

bool bpf_object_load_all(struct bpf_object *object, struct error *err)
{
    int result = bpf_object__load(object);
    return result == 0 || explain_refusal(-result, err);
}
