#include "agent/perf/command.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/process/procfs.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

bool command_fork(struct command *command, char **argv, struct error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_errno(err, "cannot run %s", argv[0]);
    AUTO_CLOSE ours = ends[0];
    AUTO_CLOSE theirs = ends[1];
    pid_t pid = fork();
    if (pid < 0)
        return error_errno(err, "cannot run %s", argv[0]);
    if (pid == 0) {
        close(ours);
        /* The child waits for one byte from the agent. A successful exec closes the socket, and
         * after a failed exec the child sends errno. */
        char go;
        if (TEMP_FAILURE_RETRY(read(theirs, &go, 1)) == 1) {
            execvp(argv[0], argv);
            send(theirs, &(int){errno}, sizeof(int), MSG_NOSIGNAL);
        }
        _exit(127);
    }
    *command = (struct command){.name = argv[0], .pid = pid, .channel_fd = file_take(&ours)};
    return true;
}

bool command_release(struct command *command, struct error *err)
{
    AUTO_CLOSE channel_fd = file_take(&command->channel_fd);
    int cause;
    if (send(channel_fd, "", 1, MSG_NOSIGNAL) != 1 ||
        TEMP_FAILURE_RETRY(read(channel_fd, &cause, sizeof cause)) != sizeof cause) {
        if (procfs_is_protected((uint32_t)command->pid))
            log_warning("the kernel does not let us sample %s, which gains privileges or is not "
                        "readable; run farstack as root instead",
                        command->name);
        return true; /* If the child was killed before exec, command_reap reports that. */
    }
    errno = cause;
    return error_errno(err, "cannot run %s", command->name);
}

void command_signal(struct command *command, int signal_number)
{
    if (!command->pid)
        return;
    SCOPED(pids) family = {0};
    ARRAY_PUSH(family.list, (uint32_t)command->pid);
    procfs_list_descendants((uint32_t)command->pid, &family);
    ARRAY_EACH (pid, family.list)
        kill((pid_t)*pid, signal_number);
    command->was_signalled = true;
}

bool command_reap(struct command *command)
{
    int status = 0;
    if (command->pid && waitpid(command->pid, &status, WNOHANG) == 0)
        return false;
    command->pid = 0;
    if (command->was_signalled)
        return true;
    if (WIFSIGNALED(status))
        log_warning("%s was ended by signal %d (%s)", command->name, WTERMSIG(status),
                    strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status) != 0)
        log_warning("%s exited with status %d", command->name, WEXITSTATUS(status));
    return true;
}

void command_deinit(struct command *command)
{
    if (command->name)
        file_close(&command->channel_fd);
    if (!command->pid)
        return;
    command_signal(command, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(command->pid, NULL, 0));
    command->pid = 0;
}
