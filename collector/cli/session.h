/* Runs one agent that records or imports into a data directory.
 *
 * If a collector already serves the directory, the agent sends its samples to that collector.
 * Otherwise the session starts a private collector and stops it afterwards. The calling process
 * must have only one thread. */
#pragma once
#include "collector/cli/program.h"

struct session_setup {
    const char *data_dir;
    const struct arguments *collector_arguments; /* Extra arguments for a private collector. */
    /* The agent's arguments, except for the collector's address. */
    const struct arguments *agent_arguments;
    bool is_terminal_free; /* No profiled command shares the terminal, so progress may be shown. */
    /* The root of the file system that holds the binaries, or NULL for "/". */
    const char *binaries_root;
};

/* Returns when the agent has exited and all its samples are stored and named. It also adds the
 * debug files that it finds near the sampled binaries, and it leaves no process running.
 *
 * SIGINT, SIGTERM or SIGHUP stops the agent. A later signal stops the wait for the collector. */
bool session_run(const struct session_setup *setup, struct error *err);

/* Like session_run, but calls `task` instead of running an agent. If the task fails with
 * ERROR_SYSTEM while it uses another session's collector, that collector may have exited. The
 * session then finds or starts another collector and calls the task again. */
typedef bool session_task(void *context, struct error *err);
bool session_run_task(const char *data_dir, session_task *task, void *context, struct error *err);
