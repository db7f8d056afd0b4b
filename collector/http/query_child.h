/* The child process that runs one HTTP query.
 *
 * The server passes the URL's parameters on without parsing them. The child limits its own memory
 * first, and only then parses them into a report request and runs it. A costly regular expression
 * or SQL statement therefore never runs on the event loop, and the server can kill it at any time.
 */
#pragma once
#include <sys/types.h>

#include "collector/query/open_source.h"

/* As a report's name, this makes the child try the database, and write a struct warning_list. */
#define QUERY_CHILD_PROBE "--probe"

/* A child exits with one of these, or else with an enum error_kind. */
enum {
    QUERY_EXIT_DAMAGE = 100, /* The database is damaged. */
    QUERY_EXIT_OUT_OF_MEMORY,
    QUERY_EXIT_SNAPSHOT_CHANGED,
};

struct query_job {
    const struct source_address *address;
    const char *report_name;
    const char *parameters; /* The URL's query string, still percent-encoded. */
    uint64_t max_bytes;     /* The most memory that the child may allocate, or 0 for no limit. */
};

/* Starts this program again as a query child. The child reads the request's body from fds[0] and
 * writes its result to fds[1]. On success it writes a JSON object with the members "type" and
 * "summary" to fds[2], and exits with 0. On failure it writes the error's text there. */
bool query_child_start(const struct query_job *job, const int fds[3], pid_t *pid,
                       struct error *err);

/* Call this early in main. In a query child it runs the query and exits; otherwise it returns. */
void query_child_main(int argc, char **argv);
