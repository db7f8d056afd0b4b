/* Runs the command that the user wants sampled.
 *
 * The agent forks the command before it does anything else, so that the command inherits none of
 * the agent's limits, signal handlers or descriptors. The child then waits to call exec until the
 * agent has opened events on it. posix_spawn cannot wait at that point, so we use fork. */
#pragma once
#include <sys/types.h>

#include "shared/base/error.h"

/* A zeroed struct means that there is no command. */
struct command {
    const char *name;
    pid_t pid;          /* 0 once the process has been reaped. */
    int channel_fd;     /* A socket to the child, open until command_release. */
    bool was_signalled; /* The agent has sent the command a signal. */
};

/* Forks a child that waits for command_release. Borrows argv. */
bool command_fork(struct command *command, char **argv, struct error *err);
/* Lets the child call exec. Returns false if exec fails. */
bool command_release(struct command *command, struct error *err);

/* Sends a signal to the command and all its descendants. */
void command_signal(struct command *command, int signal_number);
/* Returns whether the command has exited, without blocking. Logs a warning if the command failed,
 * unless the agent had sent it a signal. */
bool command_reap(struct command *command);
/* Kills the command and its descendants if the command is still running. */
void command_deinit(struct command *command);
