#include "collector/http/clients.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "collector/http/admission.h"
#include "shared/base/memory.h"

enum {
    MAX_IN_POOL = 128
};

struct pool {
    TAILQ_HEAD(, client) members; /* The least recently active client is first. */
    size_t count;
    const char *eviction_reason;
};

struct client {
    TAILQ_ENTRY(client) link;
    struct pool *pool;
    struct bufferevent *socket;
    /* Set until on_attach has run. While it is set, the client holds a reference to the socket. */
    struct event *attach_event;
    struct evhttp_connection *connection;
};

struct clients {
    struct pool unadmitted, admitted;
};

static void leave_pool(struct client *client)
{
    TAILQ_REMOVE(&client->pool->members, client, link);
    client->pool->count--;
}

static void release_attach_event(struct client *client)
{
    event_free(client->attach_event);
    client->attach_event = NULL;
    bufferevent_decref(client->socket);
}

static void delete_client(struct client *client)
{
    if (client->attach_event)
        release_attach_event(client);
    if (client->connection)
        evhttp_connection_set_closecb(client->connection, NULL, NULL);
    leave_pool(client);
    free(client);
}

/* Adds the client to the end of a pool, and evicts the oldest client if the pool is then too large.
 * Shutting the socket down makes evhttp believe that the peer has left, so evhttp frees the
 * connection itself. */
static void join_pool(struct client *client, struct pool *pool)
{
    client->pool = pool;
    TAILQ_INSERT_TAIL(&pool->members, client, link);
    pool->count++;
    if (pool->count > MAX_IN_POOL) {
        struct client *oldest = TAILQ_FIRST(&pool->members);
        int fd = bufferevent_getfd(oldest->socket);
        refusals_note(fd, "closing the HTTP connection", pool->eviction_reason);
        shutdown(fd, SHUT_RDWR);
        delete_client(oldest);
    }
}

static void on_close(struct evhttp_connection *connection, void *client)
{
    (void)connection;
    delete_client(client);
}

/* Finds the evhttp connection that owns the client's socket, in order to learn when it closes.
 * libevent 2.1 does not expose a connection until its first request is complete. But it stores the
 * connection as the argument of the socket's callbacks, and clears that argument when it frees the
 * socket. */
static void on_attach(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct client *client = context;
    void *connection = NULL;
    bufferevent_getcb(client->socket, NULL, NULL, NULL, &connection);
    release_attach_event(client);
    client->connection = connection;
    if (connection)
        evhttp_connection_set_closecb(connection, on_close, client);
    else
        delete_client(client);
}

void clients_add(struct clients *all, struct bufferevent *socket)
{
    struct client *client = NEW(struct client);
    client->socket = socket;
    bufferevent_incref(socket);
    client->attach_event = event_new(bufferevent_get_base(socket), -1, 0, on_attach, client);
    event_active(client->attach_event, 0, 0);
    join_pool(client, &all->unadmitted);
}

static struct client *find(const struct pool *pool, const struct evhttp_connection *connection)
{
    struct client *client = TAILQ_FIRST(&pool->members);
    while (client && client->connection != connection)
        client = TAILQ_NEXT(client, link);
    return client;
}

void clients_admit(struct clients *all, struct evhttp_request *request)
{
    const struct evhttp_connection *connection = evhttp_request_get_connection(request);
    struct client *client = find(&all->admitted, connection) ?: find(&all->unadmitted, connection);
    if (!client) /* The client was evicted while its request was being read. */
        return;
    leave_pool(client);
    join_pool(client, &all->admitted);
}

struct clients *clients_create(void)
{
    struct clients *all = NEW(struct clients);
    TAILQ_INIT(&all->unadmitted.members);
    TAILQ_INIT(&all->admitted.members);
    all->unadmitted.eviction_reason = "it is the oldest of too many that have not been admitted";
    all->admitted.eviction_reason = "of too many admitted ones, it asked longest ago";
    return all;
}

void clients_destroy(struct clients *all)
{
    /* The only clients left are those whose connection closed before on_attach ran. */
    struct client *next = TAILQ_FIRST(&all->unadmitted.members);
    while (next) {
        struct client *client = next;
        next = TAILQ_NEXT(client, link);
        delete_client(client);
    }
    free(all);
}
