/* Runs one agent into a data directory, with the collector that already serves the directory or
 * else with a private one. Single-threaded callers only. */
#pragma once
#include "collector/cli/program.h"

struct session_setup {
    const char *data_dir;
    const struct arguments *collector_arguments; /* Added to those of a private collector. */
    const struct arguments *agent_arguments;     /* All but those that say where to send. */
    bool is_terminal_free;     /* Nothing else draws on it while the agent runs. */
    const char *binaries_root; /* Where the binaries' file system lies; NULL for here. */
};

/* Returns when the agent has ended and all that it sent is stored and named, with the companion
 * files that lie near its binaries, and leaves nothing running. SIGINT, SIGTERM or SIGHUP stops the
 * agent; another one later cuts the wait short. */
bool session_run(const struct session_setup *setup, struct error *err);

/* Runs a task in the agent's place, and then waits likewise. The task is run again if it
 * fails with ERROR_SYSTEM, which may mean that the collector has left. */
typedef bool session_task(void *context, struct error *err);
bool session_run_task(const char *data_dir, session_task *task, void *context, struct error *err);

/* The options that a command hands on to its private collector. */
extern const struct option_spec session_collector_options[];
/* Says how to look at what was stored. */
void session_suggest_next_step(const struct options *options);
