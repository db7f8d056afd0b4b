#include "collector/http/clients.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "collector/http/refusals.h"
#include "shared/base/memory.h"

enum {
    MAX_IN_POOL = 128
};

struct pool {
    TAILQ_HEAD(, client) members; /* The one that came or asked longest ago is first. */
    size_t count;
    const char *description;
};

struct client {
    TAILQ_ENTRY(client) link;
    struct pool *pool;
    struct bufferevent *socket;
    struct event *adoption; /* While it is set, we hold a reference to the socket. */
    struct evhttp_connection *connection;
};

struct clients {
    struct pool strangers, admitted;
};

static void leave_pool(struct client *client)
{
    TAILQ_REMOVE(&client->pool->members, client, link);
    client->pool->count--;
}

static void end_adoption(struct client *client)
{
    event_free(client->adoption);
    client->adoption = NULL;
    bufferevent_decref(client->socket);
}

static void forget(struct client *client)
{
    if (client->adoption)
        end_adoption(client);
    if (client->connection)
        evhttp_connection_set_closecb(client->connection, NULL, NULL);
    leave_pool(client);
    free(client);
}

/* To evhttp, a socket that is shut down is a client that has left. */
static void join_pool(struct client *client, struct pool *pool)
{
    client->pool = pool;
    TAILQ_INSERT_TAIL(&pool->members, client, link);
    pool->count++;
    if (pool->count > MAX_IN_POOL) {
        struct client *oldest = TAILQ_FIRST(&pool->members);
        int fd = bufferevent_getfd(oldest->socket);
        refusals_note(fd, "closing the HTTP connection", pool->description);
        shutdown(fd, SHUT_RDWR);
        forget(oldest);
    }
}

static void on_close(struct evhttp_connection *connection, void *client)
{
    (void)connection;
    forget(client);
}

/* libevent 2.1 does not announce a connection before its first whole request. But it makes it the
 * argument of the socket's callbacks, and clears that when it frees the socket. */
static void on_adoption(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct client *client = context;
    void *connection = NULL;
    bufferevent_getcb(client->socket, NULL, NULL, NULL, &connection);
    end_adoption(client);
    client->connection = connection;
    if (connection)
        evhttp_connection_set_closecb(connection, on_close, client);
    else
        forget(client);
}

void clients_add(struct clients *all, struct bufferevent *socket)
{
    struct client *client = NEW(struct client);
    client->socket = socket;
    bufferevent_incref(socket);
    client->adoption = event_new(bufferevent_get_base(socket), -1, 0, on_adoption, client);
    event_active(client->adoption, 0, 0);
    join_pool(client, &all->strangers);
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
    struct client *client = find(&all->admitted, connection) ?: find(&all->strangers, connection);
    if (!client) /* It was displaced while its request was being read. */
        return;
    leave_pool(client);
    join_pool(client, &all->admitted);
}

struct clients *clients_create(void)
{
    struct clients *all = NEW(struct clients);
    TAILQ_INIT(&all->strangers.members);
    TAILQ_INIT(&all->admitted.members);
    all->strangers.description = "it is the oldest of too many that have not been admitted";
    all->admitted.description = "of too many admitted ones, it asked longest ago";
    return all;
}

void clients_destroy(struct clients *all)
{
    /* Only those that closed before their adoption are left. */
    struct client *next = TAILQ_FIRST(&all->strangers.members);
    while (next) {
        struct client *client = next;
        next = TAILQ_NEXT(client, link);
        forget(client);
    }
    free(all);
}
