/* Agents' connections: framing, the greeting, and the budget for bytes that have come in and are
 * not yet stored. For the event loop's thread. */
#pragma once
#include <event2/event.h>

#include "collector/net/guard.h"
#include "shared/net/net.h"
#include "shared/wire/framing.h"

struct connection {
    uint64_t serial; /* Never reused, so it can be kept where the connection may close. */
    char *host;      /* NULL before hello. */
    struct net_address_text peer;
    const struct guard *guard; /* NULL on the owner's socket. */

    struct connections *all;
    struct event *first_byte;   /* Waits for it, to tell TLS from plain frames. */
    struct bufferevent *socket; /* NULL until then. */
    struct event *hello_deadline;
    bool has_token;
    struct token_digest token;
    size_t reserved_bytes; /* For the frame that is coming in. */
    unsigned batches_in_flight;
    bool is_waiting, is_closing;
    struct connection *waiting_prev, *waiting_next;
};

struct connection_handlers {
    void (*greeted)(void *context, struct connection *connection);
    /* Gets every frame but hello and ping. Returning false closes the connection. */
    bool (*frame)(void *context, struct connection *connection, struct wire_frame *frame,
                  struct error *err);
    void (*closed)(void *context, struct connection *connection); /* Only for greeted ones. */
    void *context;
};

struct connections_status {
    size_t agents, waiting, reserved_bytes;
    uint64_t refusals;
};

struct connections *connections_create(struct event_base *base, struct wire_uuid store,
                                       const struct connection_handlers *handlers);
void connections_destroy(struct connections *all); /* Accepts NULL. */
/* Takes over a listening socket. The guard may be NULL. */
void connections_listen(struct connections *all, int fd, const struct guard *guard);
/* Closes the connections that their guard no longer accepts. */
void connections_review(struct connections *all);
/* Stops listening and closes every connection. */
void connections_close_all(struct connections *all);
size_t connections_count(const struct connections *all);
struct connections_status connections_status(const struct connections *all);

struct connection *connections_find(const struct connections *all, uint64_t serial);
struct connection *connections_find_host(const struct connections *all, const char *host);

/* A batch holds budget from when its frame is handled until it is answered. */
void connection_hold_batch(struct connection *connection, size_t bytes);
void connections_release_batch(struct connections *all, uint64_t serial, size_t bytes);

void connection_send(struct connection *connection, enum wire_message type,
                     const struct buffer *payload);
/* Logs the reason, tells it to the agent, and closes. The connection stays valid until the event
 * loop runs again. */
void connection_reject(struct connection *connection, const char *reason);
