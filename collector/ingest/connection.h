/* The connections from agents: the hello exchange, reading and writing wire frames, and closing the
 * connections that are too slow. Only the event loop's thread may call these functions. */
#pragma once
#include <event2/event.h>
#include <sys/queue.h>

#include "collector/ingest/receive_budget.h"
#include "collector/net/guard.h"
#include "shared/base/map.h"
#include "shared/wire/framing.h"

struct connection {
    /* A number that is never reused. Code that may outlive the connection keeps it, not a
     * pointer. */
    uint64_t serial;
    char *host;        /* NULL until the agent's hello has been accepted. */
    bool knows_boosts; /* The agent answers boost messages. */
    struct net_address_text peer;
    const struct guard *guard; /* The port's TLS and tokens; NULL on the local Unix socket. */

    /* These fields belong to uploads.c. */
    struct upload *receiving;
    /* The time up to which the agent has kept pace with its uploads. connection.c advances it too,
     * while a chunk is arriving and while the collector holds the agent back. */
    int64_t upload_progress_ms;
    /* Maps the id of each binary that this agent failed to upload to when it may be asked again. */
    struct map failed_binaries;

    /* The rest is private to connection.c. */
    struct connections *all;
    struct event *first_byte;   /* Fires at the first byte, which shows whether TLS is in use. */
    struct bufferevent *socket; /* NULL until the first byte has arrived. */
    int64_t greeting_ms;        /* How long the hello has been awaited. */
    bool has_token;
    struct token_digest token;
    struct receive_share share;
    unsigned batches_in_flight;
    size_t bytes_in_flight;
    bool is_paused, is_closing;
    /* The list that says what the connection owes, such as a hello, or NULL if nothing. */
    struct connection_list *watch_list;
    TAILQ_ENTRY(connection) watch_link;
};

struct connection_handlers {
    void (*on_hello)(void *context, struct connection *connection);
    /* Receives every message except hello and ping. Returning false closes the connection. */
    bool (*on_message)(void *context, struct connection *connection, struct wire_frame *frame,
                       struct error *err);
    /* Called only for a connection whose hello was accepted. */
    void (*on_close)(void *context, struct connection *connection);
    void *context;
};

struct connections_status {
    size_t open, agents;   /* The open connections, and those with an accepted hello. */
    size_t waiting;        /* Connections that are paused until receive memory is free. */
    size_t reserved_bytes; /* The memory for messages that are being read or are not yet stored. */
    uint64_t refusals;     /* How often an agent has failed the TLS or token checks. */
};

struct connections *connections_create(struct event_base *base, struct wire_uuid store,
                                       const struct connection_handlers *handlers);
void connections_destroy(struct connections *all); /* Call connections_close_all first. */
/* ingest_listen and ingest_reauthorize_agents describe these two functions. */
void connections_listen(struct connections *all, int fd, const struct guard *guard);
void connections_reauthorize(struct connections *all);
void connections_close_all(struct connections *all); /* It also stops listening. */
struct connections_status connections_status(const struct connections *all);

/* Returns the connection with this serial, or NULL if it is closed or closing. */
struct connection *connections_find(const struct connections *all, uint64_t serial);
/* Returns the host's latest connection, or NULL if that one is closed or closing. */
struct connection *connections_find_host(const struct connections *all, const char *host);

/* Calls `visit` for each open connection whose hello was accepted. It must not close any. */
void connections_visit_agents(const struct connections *all,
                              void (*visit)(void *context, struct connection *connection),
                              void *context);

/* Counts a batch against the receive memory limit and its connection's limit of batches. */
void connection_hold_batch(struct connection *connection, size_t bytes);
/* Undoes connection_hold_batch. It must be called even if the connection has closed since. */
void connections_release_batch(struct connections *all, uint64_t serial, size_t bytes);

void connection_send(struct connection *connection, enum wire_message type,
                     const struct buffer *payload);
/* Logs the reason, sends it to the agent in a goodbye, and closes the connection. The pointer stays
 * valid until the event loop runs again. */
void connection_reject(struct connection *connection, const char *reason);
