#include "collector/cli/program.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shared/base/files.h"

void arguments_deinit(struct arguments *arguments)
{
    ARRAY_EACH (word, arguments->list)
        free(*word);
    ARRAY_FREE(arguments->list);
}

void arguments_add(struct arguments *arguments, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *word;
    if (vasprintf(&word, format, args) < 0)
        abort();
    va_end(args);
    ARRAY_PUSH(arguments->list, word);
}

void arguments_forward(struct arguments *arguments, const struct options *options,
                       const struct option_spec *table)
{
    ARRAY_EACH (value, options->values)
        for (const struct option_spec *spec = table; spec->name; spec++)
            if (value->spec == spec)
                arguments_add(arguments, "--%s%s%s", spec->name, spec->argument ? "=" : "",
                              spec->argument ? value->text : "");
}

/* Returns the program's path if it is beside this executable, or else its bare name, for execvp to
 * find in PATH. The caller frees the result. */
static char *locate(const char *program)
{
    AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    AUTO_FREE char *sibling = self ? string_format("%s/%s", dirname(self), program) : NULL;
    return sibling && access(sibling, X_OK) == 0 ? TAKE(sibling) : string_copy(program);
}

static bool redirect(int from_fd, int to_fd)
{
    return (from_fd == to_fd ? fcntl(to_fd, F_SETFD, 0) : dup2(from_fd, to_fd)) >= 0;
}

/* Runs in the forked child. It returns only on failure, with errno set. */
static void exec_in_child(const struct program_setup *setup, pid_t parent, char **argv)
{
    if (setup->in_background) {
        /* This lets a background process write its warnings to the terminal. */
        signal(SIGTTOU, SIG_IGN);
        if (setpgid(0, 0) != 0 || !redirect(setup->input_fd, STDIN_FILENO) ||
            !redirect(setup->output_fd, STDOUT_FILENO))
            return;
    } else if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != parent) {
        return;
    }
    sigprocmask(SIG_SETMASK, setup->signal_mask, NULL);
    execvp(argv[0], argv);
}

bool program_start(struct program *program, const struct program_setup *setup, struct error *err)
{
    AUTO_FREE char *path = locate(setup->name);
    AUTO_FREE char **argv = NEW_ARRAY(char *, setup->arguments->list.count + 2);
    argv[0] = path;
    for (size_t i = 0; i < setup->arguments->list.count; i++)
        argv[i + 1] = setup->arguments->list.items[i];

    /* A successful exec closes this pipe. After a failure the child sends errno through it. */
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_errno(err, "cannot run %s", setup->name);
    AUTO_CLOSE read_fd = ends[0];
    AUTO_CLOSE write_fd = ends[1];
    pid_t parent = getpid(), pid = fork();
    if (pid < 0)
        return error_errno(err, "cannot run %s", setup->name);
    if (pid == 0) {
        exec_in_child(setup, parent, argv);
        file_write_all(write_fd, &(int){errno}, sizeof(int));
        _exit(127);
    }
    file_close(&write_fd);
    int exec_errno;
    if (TEMP_FAILURE_RETRY(read(read_fd, &exec_errno, sizeof exec_errno)) != sizeof exec_errno) {
        *program = (struct program){setup->name, pid};
        return true;
    }
    waitpid(pid, NULL, 0);
    return error_set(err, ERROR_SYSTEM, "cannot run %s: %s; install it beside farstack or in PATH",
                     setup->name, strerror(exec_errno));
}

bool program_is_running(struct program *program)
{
    if (program->pid && waitpid(program->pid, &program->status, WNOHANG) != 0)
        program->pid = 0;
    return program->pid != 0;
}

void program_signal(const struct program *program, int signal_number)
{
    if (program->pid)
        kill(program->pid, signal_number);
}

bool program_check_exit(const struct program *program, struct error *err)
{
    if (WIFSIGNALED(program->status))
        return error_set(err, ERROR_SYSTEM, "%s was ended by signal %d (%s)", program->name,
                         WTERMSIG(program->status), strsignal(WTERMSIG(program->status)));
    int code = WEXITSTATUS(program->status);
    return code == 0 || error_set(err, code == 2 ? ERROR_USAGE : ERROR_SYSTEM,
                                  "%s failed; its message is above", program->name);
}
