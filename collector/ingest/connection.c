/* A connection reads the start of a frame, reserves the frame's size from a budget that all share,
 * and only then reads on. When the budget is spent it waits its turn, and TCP pushes back. One
 * small frame at a time needs no reservation, so senders that stall cannot shut the others out. */
#include "collector/ingest/connection.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <sys/ioctl.h>
#include <utlist.h>

#include "collector/net/log_budget.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

#define INCOMING_BUDGET_BYTES (96 * MIB)
#define READ_AHEAD_BYTES (64 * KIB)
#define MAX_UNSENT_BYTES (8 * MIB)

enum {
    MAX_BATCHES_IN_FLIGHT = 16,
    HELLO_TIMEOUT_S = 10,
    STALL_TIMEOUT_S = 20, /* For a frame that holds a reservation. */
    GOODBYE_TIMEOUT_S = 2,
};

struct port {
    struct evconnlistener *listener;
    const struct guard *guard;
};

struct connections {
    struct event_base *base;
    struct wire_uuid store;
    struct connection_handlers handlers;
    ARRAY(struct port) ports;
    struct event *resume_accepting;
    struct map by_serial;
    struct map by_host; /* The latest to greet with that name. */
    uint64_t last_serial, refusals;
    size_t reserved_bytes;
    struct connection *waiting;
    struct wire_frame frame;
};

/* Anybody who can reach the port can cause a line about a connection that was never admitted. */
static bool may_log(const struct connection *connection)
{
    static struct log_budget strangers = {"refusals on the agents' port"};
    return connection->host || log_budget_take(&strangers);
}

/* Reading goes on from the event loop, so that no handler runs inside another. */
static void resume(struct connection *connection)
{
    bufferevent_enable(connection->socket, EV_READ);
    bufferevent_trigger(connection->socket, EV_READ,
                        BEV_TRIG_IGNORE_WATERMARKS | BEV_TRIG_DEFER_CALLBACKS);
}

static void stop_waiting(struct connection *connection)
{
    if (connection->is_waiting)
        DL_DELETE2(connection->all->waiting, connection, waiting_prev, waiting_next);
    connection->is_waiting = false;
}

static void release_bytes(struct connections *all, size_t bytes)
{
    all->reserved_bytes -= bytes;
    while (all->waiting && all->reserved_bytes < INCOMING_BUDGET_BYTES) {
        struct connection *next = all->waiting;
        stop_waiting(next);
        all->reserved_bytes += next->reserved_bytes;
        resume(next);
    }
}

static void release_frame(struct connection *connection)
{
    size_t bytes = connection->is_waiting ? 0 : connection->reserved_bytes;
    stop_waiting(connection);
    connection->reserved_bytes = 0;
    release_bytes(connection->all, bytes);
}

static void retire(struct connection *connection)
{
    struct connections *all = connection->all;
    if (connection->is_closing)
        return;
    connection->is_closing = true;
    release_frame(connection);
    if (!connection->host)
        return;
    if (connections_find_host(all, connection->host) == NULL)
        map_remove(&all->by_host, map_key_of_string(connection->host));
    all->handlers.closed(all->handlers.context, connection);
}

static void destroy(struct connection *connection)
{
    retire(connection);
    map_remove(&connection->all->by_serial, MAP_KEY(connection->serial, 0));
    int fd = event_get_fd(connection->first_byte);
    event_free(connection->first_byte);
    event_free(connection->hello_deadline);
    if (connection->socket)
        bufferevent_free(connection->socket);
    else
        evutil_closesocket(fd);
    free(connection->host);
    free(connection);
}

void connection_send(struct connection *connection, enum wire_message type,
                     const struct buffer *payload)
{
    wire_frame_write(bufferevent_get_output(connection->socket), type, payload);
}

static void on_goodbye_sent(struct bufferevent *socket, void *context)
{
    if (evbuffer_get_length(bufferevent_get_output(socket)) == 0)
        destroy(context);
}

static void on_socket_event(struct bufferevent *socket, short what, void *context)
{
    struct connection *connection = context;
    size_t unread = evbuffer_get_length(bufferevent_get_input(socket));
    struct error err;
    if (what == BEV_EVENT_CONNECTED)
        return;
    bool has_tls_failed = !connection->is_closing && tls_find_failure(socket, &err);
    bool is_idle = what & BEV_EVENT_TIMEOUT;
    if (connection->is_closing || !(has_tls_failed || is_idle || unread > 0) ||
        !may_log(connection)) {
        destroy(connection);
        return;
    }
    if (has_tls_failed)
        log_warning("closing the connection from %s: %s", connection->peer.text, err.text);
    else if (is_idle)
        log_info("closing the connection from %s: it is idle", connection->peer.text);
    else
        log_warning("closing the connection from %s: it ended inside a frame, after %zu bytes",
                    connection->peer.text, unread);
    destroy(connection);
}

void connection_reject(struct connection *connection, const char *reason)
{
    if (connection->is_closing)
        return;
    if (may_log(connection))
        log_warning("closing the connection from %s%s%s: %s",
                    connection->host ? connection->host : "", connection->host ? " at " : "",
                    connection->peer.text, reason);
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 1);
    pack_string_field(&payload, "reason", reason);
    connection_send(connection, WIRE_GOODBYE, &payload);
    bufferevent_disable(connection->socket, EV_READ);
    bufferevent_setcb(connection->socket, NULL, on_goodbye_sent, on_socket_event, connection);
    bufferevent_set_timeouts(connection->socket, NULL, &(struct timeval){GOODBYE_TIMEOUT_S, 0});
    retire(connection);
}

static void set_idle_timeout(struct connection *connection, int seconds)
{
    bufferevent_set_timeouts(connection->socket, &(struct timeval){seconds, 0},
                             &(struct timeval){WIRE_IDLE_TIMEOUT_S, 0});
}

static bool admit(const struct connection *connection, const char *host, struct error *err)
{
    const struct token_digest *token = connection->has_token ? &connection->token : NULL;
    bool is_admitted = !connection->guard ||
                       guard_check_agent(connection->guard, connection->socket, host, token, err);
    connection->all->refusals += !is_admitted;
    return is_admitted;
}

static bool greet(struct connection *connection, struct wire_frame *frame, struct error *err)
{
    struct connections *all = connection->all;
    const char *host = DOCUMENT_GET(string, &frame->message, "host");
    if (frame->type != WIRE_HELLO)
        return error_set(err, ERROR_INPUT, "its first frame is not hello");
    if (!*host || strlen(host) > WIRE_MAX_HOST_BYTES)
        return error_set(err, ERROR_INPUT, "its hello has no host name of 1 to %d bytes",
                         WIRE_MAX_HOST_BYTES);
    const char *token = DOCUMENT_GET(string, &frame->message, "token");
    connection->has_token = *token != '\0';
    if (connection->has_token)
        connection->token = token_digest(token);
    if (!admit(connection, host, err))
        return error_wrap(err, "%s is refused", host);
    event_del(connection->hello_deadline);
    connection->host = string_copy(host);
    map_put(&all->by_host, map_key_of_string(host), connection->serial);
    log_debug("%s connected from %s", host, connection->peer.text);

    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 2);
    pack_bytes_field(&payload, "store", &all->store, sizeof all->store);
    pack_int_field(&payload, "time_ms", clock_wall_ms());
    connection_send(connection, WIRE_WELCOME, &payload);
    all->handlers.greeted(all->handlers.context, connection);
    return true;
}

static bool handle_frame(struct connection *connection, struct wire_frame *frame, struct error *err)
{
    const struct connection_handlers *handlers = &connection->all->handlers;
    if (evbuffer_get_length(bufferevent_get_output(connection->socket)) > MAX_UNSENT_BYTES)
        return error_set(err, ERROR_INPUT, "it does not read its answers");
    if (!connection->host)
        return greet(connection, frame, err);
    if (frame->type != WIRE_PING)
        return handlers->frame(handlers->context, connection, frame, err);
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 1);
    pack_int_field(&payload, "time_ms", clock_wall_ms());
    connection_send(connection, WIRE_PONG, &payload);
    return true;
}

static bool reserve(struct connection *connection, size_t frame_bytes)
{
    struct connections *all = connection->all;
    if (connection->reserved_bytes > 0 || !connection->host)
        return !connection->is_waiting;
    if (connection->batches_in_flight >= MAX_BATCHES_IN_FLIGHT)
        return false;
    if (frame_bytes <= READ_AHEAD_BYTES && connection->batches_in_flight == 0)
        return true;
    connection->reserved_bytes = frame_bytes;
    connection->is_waiting = all->reserved_bytes >= INCOMING_BUDGET_BYTES;
    if (connection->is_waiting)
        DL_APPEND2(all->waiting, connection, waiting_prev, waiting_next);
    else
        all->reserved_bytes += frame_bytes;
    return !connection->is_waiting;
}

static bool holds_reservation(const struct connection *connection)
{
    return connection->reserved_bytes > 0 && !connection->is_waiting;
}

/* libevent 2.1 reads 4 KiB for each turn of its loop, which costs a large frame more than all else
 * that is done with it. Errors and the end of the stream are left for libevent to find. */
static void read_up_to(struct bufferevent *socket, size_t bytes)
{
    struct evbuffer *input = bufferevent_get_input(socket);
    size_t missing = bytes - MIN(evbuffer_get_length(input), bytes);
    int ready = 0;
    if (missing == 0 || tls_is_on(socket) ||
        ioctl(bufferevent_getfd(socket), FIONREAD, &ready) != 0 || ready <= 0)
        return;
    evbuffer_unfreeze(input, false);
    struct evbuffer_iovec room;
    size_t wanted = MIN(missing, (size_t)ready);
    if (evbuffer_reserve_space(input, (ev_ssize_t)wanted, &room, 1) == 1) {
        ssize_t count = recv(bufferevent_getfd(socket), room.iov_base, wanted, MSG_DONTWAIT);
        room.iov_len = (size_t)MAX(count, 0);
        evbuffer_commit_space(input, &room, 1);
    }
    evbuffer_freeze(input, false);
}

static void on_readable(struct bufferevent *socket, void *context)
{
    struct connection *connection = context;
    struct wire_frame *frame = &connection->all->frame;
    struct evbuffer *input = bufferevent_get_input(socket);
    struct error err;
    for (;;) {
        size_t limit = connection->host ? WIRE_MAX_FRAME_BYTES : WIRE_MAX_HELLO_BYTES, bytes = 0;
        enum wire_frame_status status = wire_frame_peek(input, limit, &bytes, &err);
        if (status == WIRE_FRAME_READY)
            read_up_to(socket,
                       holds_reservation(connection) ? bytes : MIN(bytes, READ_AHEAD_BYTES));
        if (status == WIRE_FRAME_READY && evbuffer_get_length(input) < MIN(bytes, READ_AHEAD_BYTES))
            status = WIRE_FRAME_INCOMPLETE;
        if (status == WIRE_FRAME_READY && !reserve(connection, bytes)) {
            bufferevent_disable(socket, EV_READ);
            return;
        }
        if (status == WIRE_FRAME_READY)
            status = wire_frame_read(input, limit, frame, &err);
        if (status == WIRE_FRAME_INCOMPLETE) {
            bufferevent_setwatermark(socket, EV_READ, 0,
                                     connection->reserved_bytes + READ_AHEAD_BYTES);
            if (connection->host)
                set_idle_timeout(connection, connection->reserved_bytes ? STALL_TIMEOUT_S
                                                                        : WIRE_IDLE_TIMEOUT_S);
            return;
        }
        if (status == WIRE_FRAME_BAD || !handle_frame(connection, frame, &err)) {
            connection_reject(connection, err.text);
            return;
        }
        release_frame(connection);
    }
}

/* An agent that is wrong about TLS is still answered in a way that it understands. */
static void on_first_byte(int fd, short what, void *context)
{
    (void)what;
    struct connection *connection = context;
    struct event_base *base = connection->all->base;
    const struct guard *guard = connection->guard;
    uint8_t first = 0;
    bool speaks_tls = recv(fd, &first, 1, MSG_PEEK) == 1 && first == TLS_FIRST_BYTE;
    if (speaks_tls && guard && guard->tls)
        connection->socket = tls_accept(base, guard->tls, fd, guard->settings.tls.ca != NULL);
    else
        connection->socket = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
    if (!connection->socket) {
        destroy(connection);
        return;
    }
    bufferevent_setwatermark(connection->socket, EV_READ, 0, READ_AHEAD_BYTES);
    bufferevent_setcb(connection->socket, on_readable, NULL, on_socket_event, connection);
    bufferevent_enable(connection->socket, EV_READ);
    if (speaks_tls && !tls_is_on(connection->socket))
        connection_reject(connection, "it speaks TLS, but this collector has no --tls-cert");
}

/* An idle timeout would let a stranger stay by sending a byte now and then. */
static void on_hello_deadline(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connection *connection = context;
    if (may_log(connection))
        log_info("closing the connection from %s: it is idle, and has sent no hello",
                 connection->peer.text);
    destroy(connection);
}

static void on_accept(struct evconnlistener *listener, int fd, struct sockaddr *address, int length,
                      void *context)
{
    (void)length;
    struct connections *all = context;
    struct connection *connection = NEW(struct connection);
    *connection =
        (struct connection){.serial = ++all->last_serial, .peer = net_format(address), .all = all};
    ARRAY_EACH (port, all->ports)
        if (port->listener == listener)
            connection->guard = port->guard;
    map_put_pointer(&all->by_serial, MAP_KEY(connection->serial, 0), connection);
    net_set_no_delay(fd);
    connection->first_byte = event_new(all->base, fd, EV_READ, on_first_byte, connection);
    connection->hello_deadline = evtimer_new(all->base, on_hello_deadline, connection);
    event_add(connection->first_byte, NULL);
    /* A local relay, such as a virtual machine's, may connect long before its agent starts. */
    int patience_s = address->sa_family == AF_UNIX ? WIRE_IDLE_TIMEOUT_S : HELLO_TIMEOUT_S;
    event_add(connection->hello_deadline, &(struct timeval){patience_s, 0});
}

/* Out of descriptors, the listener would spin. */
static void on_accept_error(struct evconnlistener *listener, void *context)
{
    struct connections *all = context;
    log_warning("accepting a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_add(all->resume_accepting, &(struct timeval){1, 0});
}

static void on_resume_accepting(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connections *all = context;
    ARRAY_EACH (port, all->ports)
        evconnlistener_enable(port->listener);
}

struct connections *connections_create(struct event_base *base, struct wire_uuid store,
                                       const struct connection_handlers *handlers)
{
    struct connections *all = NEW(struct connections);
    *all = (struct connections){.base = base, .store = store, .handlers = *handlers};
    all->resume_accepting = evtimer_new(base, on_resume_accepting, all);
    return all;
}

void connections_listen(struct connections *all, int fd, const struct guard *guard)
{
    struct evconnlistener *listener = evconnlistener_new(
        all->base, on_accept, all, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    evconnlistener_set_error_cb(listener, on_accept_error);
    ARRAY_PUSH(all->ports, (struct port){listener, guard});
}

void connections_review(struct connections *all)
{
    MAP_EACH (entry, &all->by_serial) {
        struct connection *connection = map_pointer(entry->value);
        struct error err;
        if (connection->host && !connection->is_closing &&
            !admit(connection, connection->host, &err))
            connection_reject(connection, err.text);
    }
}

void connections_close_all(struct connections *all)
{
    ARRAY_EACH (port, all->ports)
        evconnlistener_free(port->listener);
    ARRAY_FREE(all->ports);
    while (all->by_serial.count > 0)
        destroy(map_pointer(map_next(&all->by_serial, NULL)->value));
}

void connections_destroy(struct connections *all)
{
    if (!all)
        return;
    connections_close_all(all);
    event_free(all->resume_accepting);
    map_deinit(&all->by_serial);
    map_deinit(&all->by_host);
    wire_frame_deinit(&all->frame);
    free(all);
}

size_t connections_count(const struct connections *all)
{
    return all->by_serial.count;
}

struct connections_status connections_status(const struct connections *all)
{
    struct connections_status status = {.reserved_bytes = all->reserved_bytes,
                                        .refusals = all->refusals};
    MAP_EACH (entry, &all->by_serial) {
        const struct connection *connection = map_pointer(entry->value);
        status.agents += connection->host && !connection->is_closing;
        status.waiting += connection->is_waiting;
    }
    return status;
}

struct connection *connections_find(const struct connections *all, uint64_t serial)
{
    struct connection *connection = map_get_pointer(&all->by_serial, MAP_KEY(serial, 0));
    return connection && !connection->is_closing ? connection : NULL;
}

struct connection *connections_find_host(const struct connections *all, const char *host)
{
    return connections_find(all, map_get(&all->by_host, map_key_of_string(host)));
}

void connection_hold_batch(struct connection *connection, size_t bytes)
{
    connection->batches_in_flight++;
    connection->all->reserved_bytes += bytes;
}

void connections_release_batch(struct connections *all, uint64_t serial, size_t bytes)
{
    struct connection *connection = connections_find(all, serial);
    if (connection && connection->batches_in_flight-- == MAX_BATCHES_IN_FLIGHT)
        resume(connection);
    release_bytes(all, bytes);
}
