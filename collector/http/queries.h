/* Serves the reports under /api/v1/. Each query runs in a child process (query_child.h), and only a
 * few run at a time while the others wait (query_queue.h). A query is cancelled when its client
 * leaves. The event loop collects a child's whole result before it responds, so a query that fails
 * late still gets an error status. Call these functions on the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"

#define QUERIES_PATH "/api/v1/"
#define QUERY_SUMMARY_HEADER "Farstack-Summary"
#define QUERY_MAX_RESULT_MIB 256

struct queries *queries_create(const struct http_settings *settings); /* Borrows them. */
/* Close the HTTP connections first, because a response in transit uses its query's buffer. */
void queries_destroy(struct queries *queries);

void queries_serve(struct exchange *exchange);
