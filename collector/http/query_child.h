/* The child process that runs one HTTP query.
 *
 * The server passes the URL's parameters on without parsing them. The child limits its own memory
 * first, and only then parses them into a report request and runs it. A costly regular expression
 * or SQL statement therefore never runs on the event loop, and the server can kill it at any time.
 */
#pragma once
#include <sys/types.h>

#include "collector/query/open_source.h"

/* Starts this program again as a query child. `parameters` is the URL's query string, still
 * percent-encoded. The child reads the request's body from fds[0] and writes its result to fds[1].
 * On success it writes a JSON object with the members "type" and "summary" to fds[2], and exits
 * with 0. On failure it writes the error's text there, and exits with the enum error_kind. */
bool query_child_start(const struct source_address *address, const char *report_name,
                       const char *parameters, const int fds[3], pid_t *pid, struct error *err);

/* Call this early in main. In a query child it runs the query and exits; otherwise it returns. */
void query_child_main(int argc, char **argv);
