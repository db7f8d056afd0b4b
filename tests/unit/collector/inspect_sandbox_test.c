/* Each test forks a process that confines itself as the inspector's child does, and then checks
 * what that process can still do. */
#include <errno.h>
#include <pthread.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "collector/inspector/sandbox.h"
#include "tests/unit/collector/inspect_fixture.h"

enum {
    NOBODY = 65534,
};

/* cmocka's assertions do not work in a forked process, so a failure exits it instead. */
#define CHECK(condition) check(condition, #condition)

static void check(bool holds, const char *text)
{
    if (!holds) {
        fprintf(stderr, "failed: %s (errno %d)\n", text, errno);
        _exit(EXIT_FAILURE);
    }
}

static void run_forked(void (*body)(struct fixture *), struct fixture *f)
{
    pid_t pid = fork();
    if (pid == 0) {
        body(f);
        _exit(EXIT_SUCCESS);
    }
    int status;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_int_equal(status, 0);
}

/* Imitates a container or a systemd unit that refuses Landlock and the seccomp system call. It can
 * also refuse the older way of loading a filter. */
static void enter_outer_filter(bool refuses_prctl)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    uint32_t refuse = SCMP_ACT_ERRNO(EPERM);
    seccomp_rule_add(filter, refuse, SCMP_SYS(landlock_create_ruleset), 0);
    seccomp_rule_add(filter, refuse, SCMP_SYS(seccomp), 0);
    if (refuses_prctl)
        seccomp_rule_add(filter, refuse, SCMP_SYS(prctl), 1, SCMP_A0(SCMP_CMP_EQ, PR_SET_SECCOMP));
    CHECK(seccomp_load(filter) == 0);
    seccomp_release(filter);
    seccomp_api_set(1); /* libseccomp has cached that the seccomp system call works. */
}

static void try_forbidden_calls(struct fixture *f)
{
    (void)f;
    pid_t parent = getppid();
    int directory = open(".", O_RDONLY | O_CLOEXEC);
    struct error err;
    struct stat status;
    CHECK(sandbox_enter(&err));
    CHECK(open("secret", O_RDONLY | O_CLOEXEC) < 0 && errno == EPERM);
    CHECK(openat(directory, "secret", O_RDONLY | O_CLOEXEC) < 0);
    CHECK(open("new", O_WRONLY | O_CREAT | O_CLOEXEC, 0600) < 0);
    CHECK(unlink("secret") < 0);
    CHECK(stat("secret", &status) < 0);
    CHECK(fstatat(directory, "secret", &status, AT_EMPTY_PATH) < 0 || S_ISDIR(status.st_mode));
    CHECK(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0) < 0);
    CHECK(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) < 0);
    CHECK(syscall(SYS_execve, "/bin/false", (char *[]){"false", NULL}, environ) < 0);
    CHECK(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) < 0);
    CHECK(kill(parent, 0) < 0 && tgkill(parent, parent, 0) < 0);
    CHECK(ptrace(PTRACE_TRACEME, 0, NULL, NULL) < 0);
    CHECK(mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED);
}

static void try_forbidden_calls_without_landlock(struct fixture *f)
{
    enter_outer_filter(false);
    try_forbidden_calls(f);
}

static void a_confined_process_cannot_reach_files_sockets_or_processes(void **state)
{
    write_text("secret", "");
    run_forked(try_forbidden_calls, *state);
    run_forked(try_forbidden_calls_without_landlock, *state);
}

static void examine_open_file(struct fixture *f)
{
    (void)f;
    int fd = open("given", O_RDONLY | O_CLOEXEC);
    struct error err;
    struct stat status;
    CHECK(sandbox_enter(&err));
    CHECK(fstat(fd, &status) == 0 && status.st_size == 3);
}

static void a_confined_process_can_examine_its_descriptors(void **state)
{
    write_text("given", "abc");
    run_forked(examine_open_file, *state);
}

static void do_nothing(void)
{
}

static void initialise_once(struct fixture *f)
{
    (void)f;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct error err;
    CHECK(sandbox_enter(&err));
    CHECK(pthread_once(&once, do_nothing) == 0);
}

static void a_confined_library_can_use_pthread_once(void **state)
{
    run_forked(initialise_once, *state);
}

static bool describe_outer(struct fixture *f, struct error *err)
{
    use_files(f, "program", "");
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = offset_of("program", "outer")});
    return inspector_describe_sites(f->inspector, &f->binary, &f->query, err);
}

static void inspect_unprivileged_under_outer_filter(struct fixture *f)
{
    struct error err;
    CHECK(getuid() != 0 || (setuid(NOBODY) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0));
    enter_outer_filter(false);
    CHECK(describe_outer(f, &err) && f->query.rules.count == 1);
    inspector_destroy(f->inspector);
}

static void inspect_without_seccomp(struct fixture *f)
{
    struct error err;
    enter_outer_filter(true);
    CHECK(describe_outer(f, &err) && f->query.rules.count == 1);
    inspector_destroy(f->inspector);

    CHECK(!sandbox_enter(&err) && strstr(err.text, "seccomp"));
    CHECK(open("program", O_RDONLY | O_CLOEXEC) < 0 && errno == EMFILE);
}

static void the_child_needs_neither_root_nor_landlock_nor_seccomp(void **state)
{
    write_text("a.c", inlining_source);
    shell("gcc -O2 a.c -o program && chmod a+rx . program");
    run_forked(inspect_unprivileged_under_outer_filter, *state);
    run_forked(inspect_without_seccomp, *state);
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(a_confined_process_cannot_reach_files_sockets_or_processes),
        INSPECT_TEST(a_confined_process_can_examine_its_descriptors),
        INSPECT_TEST(a_confined_library_can_use_pthread_once),
        INSPECT_TEST(the_child_needs_neither_root_nor_landlock_nor_seccomp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
