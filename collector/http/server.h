/* The HTTP server: a table of routes, behind checks that hold for all of them.
 * For the event loop's thread. */
#pragma once
#include <event2/event.h>

#include "collector/binaries/catalog.h"
#include "collector/ingest/ingest.h"
#include "collector/query/open_source.h"

struct http_server;

/* Everything here is borrowed. */
struct http_settings {
    struct event_base *base;
    struct source_address address; /* Of what questions are asked. */
    int64_t sql_timeout_ms;        /* For any of them. */
    /* Only a collector has these. */
    struct catalog *catalog;
    const struct ingest *ingest;
    const char *data_dir, *files_dir;
    bool forwards;
};

struct http_server *http_server_create(const struct http_settings *settings);
/* Runs the event loop until the uploads that have come in whole are stored. Accepts NULL. */
void http_server_destroy(struct http_server *server);

/* Takes over a listening socket. Without a guard, clients need no token. */
void http_server_listen(struct http_server *server, int fd, struct guard *guard);

/* Whether a client is in the middle of an upload. */
bool http_server_is_busy(const struct http_server *server);
