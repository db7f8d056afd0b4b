/* The command that the agent runs and samples. It is forked first of all, so that it inherits none
 * of the agent's limits, signal handlers or descriptors, and waits until its events are open. */
#pragma once
#include <sys/types.h>

#include "shared/base/error.h"

/* All zeroes is no command. */
struct command {
    const char *name;
    pid_t pid; /* 0 once it has been reaped. */
    int channel_fd;
    bool was_signalled; /* By us. */
};

/* Borrows argv. */
bool command_fork(struct command *command, char **argv, struct error *err);
/* Lets it exec, and fails if that does. */
bool command_release(struct command *command, struct error *err);

/* Signals it and its descendants. */
void command_signal(struct command *command, int signal_number);
/* Does not wait. Notes an unsuccessful end that we did not cause. */
bool command_reap(struct command *command);
/* Kills it if it still runs. */
void command_deinit(struct command *command);
