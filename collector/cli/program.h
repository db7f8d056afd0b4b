/* Starts and watches farstack-agent and farstack-collector as child processes. The calling process
 * must have only one thread. */
#pragma once
#include <signal.h>
#include <sys/types.h>

#include "shared/options/options.h"

/* A list of arguments that owns its strings. */
struct arguments {
    ARRAY(char *) list;
};

void arguments_deinit(struct arguments *arguments);
void arguments_add(struct arguments *arguments, const char *format, ...) PRINTF_LIKE(2);
/* Adds an argument for each given option that is in the table, in the order in which they were
 * given. */
void arguments_forward(struct arguments *arguments, const struct options *options,
                       const struct option_spec *table);

struct program {
    const char *name;
    pid_t pid;  /* 0 before the program starts and after it is reaped. */
    int status; /* Its wait status, once it is reaped. */
};

struct program_setup {
    const char *name; /* The program is looked for beside this executable, and then in PATH. */
    const struct arguments *arguments;
    const sigset_t *signal_mask;
    /* A program in the background gets its own process group, so that Ctrl-C does not reach it, and
     * gets input_fd and output_fd as its stdin and stdout. A program in the foreground shares the
     * caller's group and streams, and gets SIGTERM if the caller dies. */
    bool in_background;
    int input_fd, output_fd;
};

bool program_start(struct program *program, const struct program_setup *setup, struct error *err);
/* Returns whether the program is still running, and reaps it if it has exited. */
bool program_is_running(struct program *program);
void program_signal(const struct program *program, int signal_number);
/* Fails unless the reaped program exited with 0. The exit status 2 becomes ERROR_USAGE. */
bool program_check_exit(const struct program *program, struct error *err);
