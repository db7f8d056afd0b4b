/* All connections share one receive budget, which limits the memory for batches that are being read
 * or are not yet stored.
 *
 * A connection reads the first READ_AHEAD_BYTES of a wire frame, reserves the frame's whole size
 * from the budget, and only then reads the rest. If the budget is used up, the connection joins a
 * queue and stops reading, so that TCP slows its agent down. A connection with no batch in flight
 * may read a small wire frame without a reservation. Agents that stall while they hold the budget
 * therefore cannot lock out the small messages of the others.
 *
 * A connection closes in two steps. begin_close hides it from the rest of the collector and returns
 * its reservation. destroy frees it, which may happen later, after its goodbye has been sent. */
#include "collector/ingest/connection.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <sys/ioctl.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

#define RECEIVE_BUDGET_BYTES (96 * MIB)
#define READ_AHEAD_BYTES (64 * KIB)
#define MAX_UNSENT_BYTES (8 * MIB)

enum {
    MAX_BATCHES_IN_FLIGHT = 16,
    HELLO_TIMEOUT_S = 10,
    STALL_TIMEOUT_S = 20, /* The idle timeout of a connection that holds receive budget. */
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
    struct map by_host; /* host name -> the serial of the host's latest connection */
    uint64_t last_serial, refusals;
    size_t reserved_bytes;
    TAILQ_HEAD(, connection) waiting; /* Connections that wait for receive budget, oldest first. */
    struct wire_frame frame;          /* All connections parse into this, to reuse its memory. */
};

/* Returns whether a line about this connection may be logged. Anybody who can reach the port can
 * cause lines about connections without an accepted hello, so such lines are rate-limited. */
static bool may_log_about(const struct connection *connection)
{
    static struct log_budget refusal_log = {"refusals on the agents' port"};
    return connection->host || log_budget_take(&refusal_log);
}

/* The read callback is deferred, so that one handler never runs inside another. */
static void resume_reading(struct connection *connection)
{
    bufferevent_enable(connection->socket, EV_READ);
    bufferevent_trigger(connection->socket, EV_READ,
                        BEV_TRIG_IGNORE_WATERMARKS | BEV_TRIG_DEFER_CALLBACKS);
}

/* Returns bytes to the receive budget, and lets paused connections reserve their next message while
 * the budget has room. The last of those reservations may overdraw the budget. */
static void release_bytes(struct connections *all, size_t bytes)
{
    all->reserved_bytes -= bytes;
    while (!TAILQ_EMPTY(&all->waiting) && all->reserved_bytes < RECEIVE_BUDGET_BYTES) {
        struct connection *next = TAILQ_FIRST(&all->waiting);
        TAILQ_REMOVE(&all->waiting, next, waiting_link);
        next->is_waiting = false;
        all->reserved_bytes += next->reserved_bytes;
        resume_reading(next);
    }
}

static void release_reservation(struct connection *connection)
{
    size_t bytes = connection->is_waiting ? 0 : connection->reserved_bytes;
    if (connection->is_waiting)
        TAILQ_REMOVE(&connection->all->waiting, connection, waiting_link);
    connection->is_waiting = false;
    connection->reserved_bytes = 0;
    release_bytes(connection->all, bytes);
}

static void begin_close(struct connection *connection)
{
    struct connections *all = connection->all;
    if (connection->is_closing)
        return;
    connection->is_closing = true;
    release_reservation(connection);
    if (!connection->host)
        return;
    if (!connections_find_host(all, connection->host))
        map_remove(&all->by_host, map_key_of_string(connection->host));
    all->handlers.on_close(all->handlers.context, connection);
}

static void destroy(struct connection *connection)
{
    begin_close(connection);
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
    bool is_unusual = !connection->is_closing && (has_tls_failed || is_idle || unread > 0);
    if (is_unusual && may_log_about(connection)) {
        const char *peer = connection->peer.text;
        if (has_tls_failed)
            log_warning("closing the connection from %s: %s", peer, err.text);
        else if (is_idle)
            log_info("closing the connection from %s: it is idle", peer);
        else
            log_warning("closing the connection from %s: it ended inside a frame, after %zu bytes",
                        peer, unread);
    }
    destroy(connection);
}

void connection_reject(struct connection *connection, const char *reason)
{
    if (connection->is_closing)
        return;
    if (may_log_about(connection))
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
    begin_close(connection);
}

static bool authorize(const struct connection *connection, const char *host, struct error *err)
{
    const struct token_digest *token = connection->has_token ? &connection->token : NULL;
    bool is_authorized = !connection->guard ||
                         guard_check_agent(connection->guard, connection->socket, host, token, err);
    connection->all->refusals += !is_authorized;
    return is_authorized;
}

static bool handle_hello(struct connection *connection, struct wire_frame *frame, struct error *err)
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
    if (!authorize(connection, host, err))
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
    all->handlers.on_hello(all->handlers.context);
    return true;
}

static bool handle_message(struct connection *connection, struct wire_frame *frame,
                           struct error *err)
{
    const struct connection_handlers *handlers = &connection->all->handlers;
    if (evbuffer_get_length(bufferevent_get_output(connection->socket)) > MAX_UNSENT_BYTES)
        return error_set(err, ERROR_INPUT, "it does not read its answers");
    if (!connection->host)
        return handle_hello(connection, frame, err);
    if (frame->type != WIRE_PING)
        return handlers->on_message(handlers->context, connection, frame, err);
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 1);
    pack_int_field(&payload, "time_ms", clock_wall_ms());
    connection_send(connection, WIRE_PONG, &payload);
    return true;
}

/* Reserves receive budget for a message, and returns whether the rest of it may be read now. If
 * not, resume_reading is called when the budget has room or a batch of this connection is done. */
static bool reserve_for_frame(struct connection *connection, size_t frame_bytes)
{
    struct connections *all = connection->all;
    if (connection->reserved_bytes > 0 || !connection->host)
        return !connection->is_waiting;
    if (connection->batches_in_flight >= MAX_BATCHES_IN_FLIGHT)
        return false;
    if (frame_bytes <= READ_AHEAD_BYTES && connection->batches_in_flight == 0)
        return true;
    connection->reserved_bytes = frame_bytes;
    connection->is_waiting = all->reserved_bytes >= RECEIVE_BUDGET_BYTES;
    if (connection->is_waiting)
        TAILQ_INSERT_TAIL(&all->waiting, connection, waiting_link);
    else
        all->reserved_bytes += frame_bytes;
    return !connection->is_waiting;
}

/* Reads from the socket without blocking, until its input buffer holds `bytes`. libevent 2.1 reads
 * only 4 KiB in each turn of its loop, and for a large wire frame those turns cost more than all
 * the other work on it. Errors and the end of the stream are left for libevent to find. */
static void read_up_to(struct bufferevent *socket, size_t bytes)
{
    struct evbuffer *input = bufferevent_get_input(socket);
    size_t missing = bytes - MIN(evbuffer_get_length(input), bytes);
    int ready = 0;
    if (missing == 0 || tls_is_on(socket) ||
        ioctl(bufferevent_getfd(socket), FIONREAD, &ready) != 0 || ready <= 0)
        return;
    evbuffer_unfreeze(input, false);
    struct evbuffer_iovec space;
    size_t wanted = MIN(missing, (size_t)ready);
    if (evbuffer_reserve_space(input, (ev_ssize_t)wanted, &space, 1) == 1) {
        ssize_t count = recv(bufferevent_getfd(socket), space.iov_base, wanted, MSG_DONTWAIT);
        space.iov_len = (size_t)MAX(count, 0);
        evbuffer_commit_space(input, &space, 1);
    }
    evbuffer_freeze(input, false);
}

/* Sets the limit on buffered input and the timeouts, for the wait until more bytes arrive. */
static void wait_for_more(struct connection *connection)
{
    size_t reserved_bytes = connection->reserved_bytes;
    bufferevent_setwatermark(connection->socket, EV_READ, 0, reserved_bytes + READ_AHEAD_BYTES);
    struct timeval read_timeout = {reserved_bytes ? STALL_TIMEOUT_S : WIRE_IDLE_TIMEOUT_S, 0};
    if (connection->host)
        bufferevent_set_timeouts(connection->socket, &read_timeout,
                                 &(struct timeval){WIRE_IDLE_TIMEOUT_S, 0});
}

static void on_readable(struct bufferevent *socket, void *context)
{
    struct connection *connection = context;
    struct wire_frame *frame = &connection->all->frame;
    struct evbuffer *input = bufferevent_get_input(socket);
    struct error err;
    for (;;) {
        size_t limit = connection->host ? WIRE_MAX_FRAME_BYTES : WIRE_MAX_HELLO_BYTES;
        size_t frame_bytes = 0;
        enum wire_frame_status status = wire_frame_peek(input, limit, &frame_bytes, &err);
        if (status == WIRE_FRAME_READY) {
            /* A header alone must not tie up memory, so the agent has to send the start of the
             * message before its size is reserved. */
            size_t first_part_bytes = MIN(frame_bytes, READ_AHEAD_BYTES);
            bool is_reserved = connection->reserved_bytes > 0 && !connection->is_waiting;
            read_up_to(socket, is_reserved ? frame_bytes : first_part_bytes);
            if (evbuffer_get_length(input) < first_part_bytes) {
                status = WIRE_FRAME_INCOMPLETE;
            } else if (reserve_for_frame(connection, frame_bytes)) {
                status = wire_frame_read(input, limit, frame, &err);
            } else {
                bufferevent_disable(socket, EV_READ);
                return;
            }
        }
        if (status == WIRE_FRAME_INCOMPLETE) {
            wait_for_more(connection);
            return;
        }
        if (status == WIRE_FRAME_BAD || !handle_message(connection, frame, &err)) {
            connection_reject(connection, err.text);
            return;
        }
        release_reservation(connection);
    }
}

/* Chooses between TLS and plain TCP by the first byte that the agent sends. An agent that uses
 * plain TCP where TLS is required can then still read the goodbye that explains its mistake. */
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

/* The hello has a fixed deadline. With only an idle timeout, an unauthenticated client could keep
 * its connection by sending a byte now and then. */
static void on_hello_deadline(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connection *connection = context;
    if (may_log_about(connection))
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
    /* A relay, as from a virtual machine, may connect to the Unix socket long before the agent
     * behind it sends hello. */
    int timeout_s = address->sa_family == AF_UNIX ? WIRE_IDLE_TIMEOUT_S : HELLO_TIMEOUT_S;
    event_add(connection->hello_deadline, &(struct timeval){timeout_s, 0});
}

/* Pauses accepting for a second, or a shortage of file descriptors would cause a busy loop. */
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
    TAILQ_INIT(&all->waiting);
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

void connections_reauthorize(struct connections *all)
{
    MAP_EACH (entry, &all->by_serial) {
        struct connection *connection = map_pointer(entry->value);
        struct error err;
        if (connection->host && !connection->is_closing &&
            !authorize(connection, connection->host, &err))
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
    event_free(all->resume_accepting);
    map_deinit(&all->by_serial);
    map_deinit(&all->by_host);
    wire_frame_deinit(&all->frame);
    free(all);
}

struct connections_status connections_status(const struct connections *all)
{
    struct connections_status status = {.open = all->by_serial.count,
                                        .reserved_bytes = all->reserved_bytes,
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
    if (connection && connection->batches_in_flight == MAX_BATCHES_IN_FLIGHT)
        resume_reading(connection);
    if (connection)
        connection->batches_in_flight--;
    release_bytes(all, bytes);
}
