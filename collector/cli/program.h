/* Runs the other farstack programs. Single-threaded callers only. */
#pragma once
#include <signal.h>
#include <sys/types.h>

#include "shared/options/options.h"

/* An owned argument vector. */
struct arguments {
    ARRAY(char *) list;
};

void arguments_deinit(struct arguments *arguments);
void arguments_add(struct arguments *arguments, const char *format, ...) PRINTF_LIKE(2);
/* Repeats, in their order, the options that were given and belong to the table. */
void arguments_forward(struct arguments *arguments, const struct options *options,
                       const struct option_spec *table);

struct program {
    const char *name;
    pid_t pid;  /* 0 unless it has started and has not been reaped. */
    int status; /* As from waitpid, once reaped. */
};

struct program_setup {
    const char *name; /* Looked for beside this executable, then in PATH. */
    const struct arguments *arguments;
    const sigset_t *signal_mask;
    /* A program in the background has a process group of its own, out of reach of Ctrl-C, and these
     * for stdin and stdout. One in the foreground shares ours, and gets SIGTERM if we die. */
    bool in_background;
    int input_fd, output_fd;
};

bool program_start(struct program *program, const struct program_setup *setup, struct error *err);
/* Reaps the program if it has ended. */
bool program_is_running(struct program *program);
void program_signal(const struct program *program, int signal_number);
/* After its end: fails unless it exited with 0. Its exit status 2 is a usage error. */
bool program_check_exit(const struct program *program, struct error *err);
