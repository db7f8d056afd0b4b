/* Waits until a collector has no pending work, by polling its database or its HTTP API. */
#pragma once
#include "collector/cli/http_client.h"
#include "collector/query/open_source.h"

#define WAITING_FOREVER INT64_C(-1)

/* Shows the pending work as a progress line. Does nothing if stderr is not a terminal, or if the
 * directory has no database yet. */
void waiting_show_pending(const char *data_dir);

/* Returns when no work is pending. Fails at the timeout, or if work is pending and no collector is
 * running to do it. It polls the server if `client` is not NULL, and otherwise the address. */
bool waiting_until_idle(const struct source_address *address, struct http_client *client,
                        int64_t timeout_ms, struct error *err);
