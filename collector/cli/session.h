/* Runs an agent, or a task that uploads files, against the collector of a data directory, and waits
 * until that collector has finished its work.
 *
 * If no collector serves the directory, the session starts a private one and stops it afterwards.
 * The calling process must have only one thread. */
#pragma once
#include "collector/cli/http_client.h"
#include "collector/query/open_source.h"

#define WAIT_FOREVER INT64_C(-1)

/* A list that owns its strings. A zeroed struct is an empty list. */
struct strings {
    ARRAY(char *) list;
};

void strings_deinit(struct strings *strings);
#define STRINGS_ADD(strings, ...) ARRAY_PUSH((strings)->list, string_format(__VA_ARGS__))

struct session_setup {
    const char *data_dir;
    struct strings collector_arguments; /* Extra arguments, if a collector must be started. */
    struct strings agent_arguments;     /* The session adds the collector's address. */
    bool is_terminal_free; /* No profiled command shares the terminal, so progress may be shown. */
    /* If this is set, it runs instead of an agent, to upload files. After ERROR_SYSTEM it is called
     * again if the collector was not started by this session, because that one may have exited. */
    bool (*task)(void *context, struct http_client *collector, struct error *err);
    void *context;
};

/* Returns when the agent or the task has ended and the collector has no work left. It leaves no
 * process running. SIGINT, SIGTERM or SIGHUP stops the agent, and a later signal stops the wait. */
bool session_run(const struct session_setup *setup, struct error *err);

/* Waits until the collector has no pending work. Fails at the timeout, or if work is pending and no
 * collector is running. It polls over HTTP, or the database at `address` if `client` is NULL. */
bool collector_wait(const struct source_address *address, struct http_client *client,
                    int64_t timeout_ms, struct error *err);
