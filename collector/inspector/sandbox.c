/* The sandbox has two walls.
 *
 * The first is a seccomp filter that allows only the system calls listed here. None of them takes a
 * path, creates a socket or a process, or acts on another process. This wall is enough by itself.
 * The second is a Landlock rule set without rules, which denies access to the whole file system.
 * Each wall is used only where the system offers it.
 *
 * glibc implements fstat() with newfstatat(), which could also examine any path. The filter turns
 * that call into a SIGSYS, and the handler makes the fstat system call instead. The handler runs
 * inside the sandbox, so a process that tampers with it gains nothing.
 *
 * Without the filter, the soft limit on descriptors is 0 except while the process receives some.
 * That does not stop an exploit, but it stops libdw from opening the paths that a binary states. */
#include "collector/inspector/sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/landlock.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "shared/base/files.h"

/* These name the registers with a system call's arguments and result. Other architectures get no
 * seccomp filter. */
#if defined(__x86_64__)
#define ARGUMENTS(r) (r)->gregs[REG_RDI], (r)->gregs[REG_RSI], (r)->gregs[REG_RDX]
#define RESULT gregs[REG_RAX]
#elif defined(__aarch64__)
#define ARGUMENTS(r) (r)->regs[0], (r)->regs[1], (r)->regs[2]
#define RESULT regs[0]
#endif

static bool has_filter;

#ifdef ARGUMENTS
/* libseccomp skips the calls that an architecture does not have. */
static const int always_allowed[] = {
    /* Memory. glibc's qsort() calls sysinfo to size its buffer, and malloc() calls getrandom. */
    SCMP_SYS(brk), SCMP_SYS(mremap), SCMP_SYS(munmap), SCMP_SYS(sysinfo), SCMP_SYS(getrandom),
    /* Descriptors that the process already has. */
    SCMP_SYS(fstat), SCMP_SYS(pread64), SCMP_SYS(close),
    /* The process's own signals, alarm(), abort() and exit. */
    SCMP_SYS(rt_sigaction), SCMP_SYS(rt_sigprocmask), SCMP_SYS(rt_sigreturn),
    SCMP_SYS(restart_syscall), SCMP_SYS(alarm), SCMP_SYS(setitimer), SCMP_SYS(getpid),
    SCMP_SYS(gettid), SCMP_SYS(exit), SCMP_SYS(exit_group),
    /* The sanitizers' runtimes. */
    SCMP_SYS(clock_gettime), SCMP_SYS(clock_nanosleep), SCMP_SYS(sched_yield),
    SCMP_SYS(sigaltstack)};

/* Handles a newfstatat call that the filter has trapped. */
static void emulate_fstat(int signal_number, siginfo_t *info, void *context)
{
    (void)signal_number, (void)info;
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    uintptr_t arguments[] = {ARGUMENTS(registers)};
    int saved_errno = errno;
    long result = syscall(SYS_fstat, arguments[0], arguments[2]);
    registers->RESULT = result < 0 ? -errno : result;
    errno = saved_errno;
}

/* Where an outer filter forbids the seccomp system call, as systemd's @system-service does,
 * libseccomp loads the filter with prctl instead. */
static bool enter_seccomp(struct error *err)
{
    const struct {
        uint32_t action;
        int call;
        struct scmp_arg_cmp condition; /* All zeroes if the rule always applies. */
    } rules[] = {
        {SCMP_ACT_ALLOW, SCMP_SYS(recvmsg), SCMP_A0(SCMP_CMP_EQ, STDIN_FILENO)},
        {SCMP_ACT_ALLOW, SCMP_SYS(write), SCMP_A0(SCMP_CMP_LE, STDERR_FILENO)},
        {SCMP_ACT_ALLOW, SCMP_SYS(writev), SCMP_A0(SCMP_CMP_EQ, STDERR_FILENO)},
        {SCMP_ACT_ALLOW, SCMP_SYS(fcntl), SCMP_A1(SCMP_CMP_EQ, F_GETFD)},
        {SCMP_ACT_ALLOW, SCMP_SYS(mmap), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)},
        {SCMP_ACT_ALLOW, SCMP_SYS(mprotect), SCMP_A2(SCMP_CMP_MASKED_EQ, PROT_EXEC, 0)},
        /* Advice above MADV_DODUMP is denied, because some of it lets root take pages offline. */
        {SCMP_ACT_ALLOW, SCMP_SYS(madvise), SCMP_A2(SCMP_CMP_LE, MADV_DODUMP)},
        {SCMP_ACT_ALLOW, SCMP_SYS(tgkill), SCMP_A0(SCMP_CMP_EQ, (scmp_datum_t)getpid())},
        /* pthread_once() always wakes its waiters, and glibc aborts if that is refused. */
        {SCMP_ACT_ALLOW, SCMP_SYS(futex), SCMP_A1(SCMP_CMP_EQ, FUTEX_WAKE_PRIVATE)},
        {SCMP_ACT_TRAP, SCMP_SYS(newfstatat), SCMP_A3(SCMP_CMP_EQ, AT_EMPTY_PATH)},
    };
    struct sigaction action = {.sa_sigaction = emulate_fstat, .sa_flags = SA_SIGINFO};
    sigaction(SIGSYS, &action, NULL);
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    if (!filter)
        return error_set(err, ERROR_SYSTEM, "creating a seccomp filter failed");
    seccomp_attr_set(filter, SCMP_FLTATR_API_SYSRAWRC, 1); /* Report the kernel's own errno. */
    int status = 0;
    for (size_t i = 0; status == 0 && i < COUNT_OF(always_allowed); i++)
        status = seccomp_rule_add(filter, SCMP_ACT_ALLOW, always_allowed[i], 0);
    for (size_t i = 0; status == 0 && i < COUNT_OF(rules); i++)
        status = seccomp_rule_add_array(filter, rules[i].action, rules[i].call,
                                        rules[i].condition.op != 0, &rules[i].condition);
    if (status == 0)
        status = seccomp_load(filter);
    seccomp_release(filter);
    errno = -status;
    return status == 0 || error_errno(err, "loading a seccomp filter");
}
#else
static bool enter_seccomp(struct error *err)
{
    return error_set(err, ERROR_SYSTEM, "there is no seccomp filter for this architecture");
}
#endif

void sandbox_allow_descriptors(bool allowed)
{
    struct rlimit limit;
    if (!has_filter && getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){allowed ? limit.rlim_max : 0, limit.rlim_max});
}

bool sandbox_enter(struct error *err)
{
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); /* Landlock needs this. libseccomp sets it again. */
    /* These are all the rights of Landlock's first version, which every later one accepts. */
    struct landlock_ruleset_attr denied = {(LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1};
    AUTO_CLOSE rule_set = (int)syscall(SYS_landlock_create_ruleset, &denied, sizeof denied, 0);
    if (rule_set >= 0)
        syscall(SYS_landlock_restrict_self, rule_set, 0);
    has_filter = enter_seccomp(err);
    sandbox_allow_descriptors(false);
    return has_filter;
}
