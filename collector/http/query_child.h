/* The child process that runs one HTTP query.
 *
 * The server passes the URL's parameters on without parsing them. The child limits its own memory
 * first, and only then parses them into a report request and runs it. A costly regular expression
 * or SQL statement therefore never runs on the event loop, and the server can kill it at any time.
 */
#pragma once
#include <sys/types.h>

#include "collector/query/open_source.h"

struct query_child_setup {
    struct source_address address;
    const char *report_name;
    const char *parameters; /* The query string of the URL, still percent-encoded. */
    /* These become the child's stdin, stdout and stderr. */
    int body_fd, result_fd, outcome_fd;
};

/* Starts this program again as a query child. On success the child writes a JSON object with the
 * members "type" and "summary" to outcome_fd, and exits with 0. On failure it writes the error's
 * text there, and exits with the enum error_kind. */
bool query_child_start(const struct query_child_setup *setup, pid_t *pid, struct error *err);

/* Call this early in main. In a query child it runs the query and exits; otherwise it returns. */
void query_child_main(int argc, char **argv);
