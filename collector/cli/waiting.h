/* Watches a collector from outside until it has finished what it accepted. */
#pragma once
#include "collector/cli/http_client.h"
#include "collector/query/open_source.h"

#define WAITING_FOREVER INT64_C(-1)

/* Shows the pending work as a line of progress, if there is a database and a terminal. */
void waiting_show_pending(const char *data_dir);

/* These return when nothing is pending, and fail if work is left that no collector is there to do.
 */
bool waiting_for_source(const struct source_address *address, int64_t timeout_ms,
                        struct error *err);
bool waiting_for_server(struct http_client *client, int64_t timeout_ms, struct error *err);
