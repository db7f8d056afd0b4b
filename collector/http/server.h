/* The HTTP server. It finds each request's route in a table, checks that the client has the route's
 * role, and calls the route's handler. Only the event loop's thread may call these functions. */
#pragma once
#include <event2/event.h>

#include "collector/binaries/catalog.h"
#include "collector/ingest/ingest.h"
#include "collector/query/open_source.h"

/* The server borrows these pointers and strings, so they must outlive it. */
struct http_settings {
    struct event_base *base;
    struct source_address address; /* The database that reports and SQL read. */
    int64_t sql_timeout_ms;        /* The time limit of each report or SQL query. */
    /* farstack-collector sets the fields below. `farstack serve` leaves them zero. */
    struct catalog *catalog;
    const struct ingest *ingest;
    struct warnings *warnings;
    const char *data_dir, *files_dir;
    struct store *forwarded_store; /* NULL unless the store is forwarded to ClickHouse. */
};

struct http_server *http_server_create(const struct http_settings *settings);
/* Accepts NULL. It first runs the event loop until the completely received uploads are stored. */
void http_server_destroy(struct http_server *server);

/* Takes ownership of a listening socket. If the guard is NULL, clients need no token. */
void http_server_listen(struct http_server *server, int fd, struct guard *guard);

/* Returns whether a client is in the middle of an upload. */
bool http_server_is_busy(const struct http_server *server);
