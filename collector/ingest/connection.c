/* Once a connection has read READ_AHEAD_BYTES more than the receive budget has granted it, it asks
 * for room for all that has arrived of its wire frame. It stops reading, so that TCP slows its
 * agent down, while the budget has no room, while it has too much in flight, and while its agent
 * does not read the answers. libevent reads only 4 KiB or a TLS record between callbacks, so no
 * watermark is needed. One would strand the rest of a record inside OpenSSL, where no event sees
 * it.
 *
 * At most MAX_GREETING connections are between their first byte and their hello. Further ones are
 * deferred, and the newest of them goes first: its agent is the least likely to have given up, and
 * it need not wait for a crowd of stalled ones.
 *
 * A timer watches the connections that owe a hello or the rest of a wire frame. It counts its own
 * ticks and not the clock's time, and skips those that the collector is not reading. So an agent is
 * never blamed when the collector is busy, stopped or holding it back.
 *
 * A connection closes in two steps. begin_close hides it from the rest of the collector and returns
 * its reservation. destroy frees it, which may happen later, after its goodbye has been sent. */
#include "collector/ingest/connection.h"

#include <event2/bufferevent.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "collector/ingest/ports.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define READ_AHEAD_BYTES (4 * KIB)
#define MAX_UNSENT_BYTES (16 * KIB)
/* One agent's batches may not fill the workers' queues, where all others would wait behind them. */
#define MAX_BYTES_IN_FLIGHT (8 * MIB)

enum {
    MAX_BATCHES_IN_FLIGHT = 16,
    MAX_PING_BYTES = 16, /* A wire frame this small needs no budget. No batch fits in one. */
    /* When a whole fleet connects at once, this bounds the memory of the TLS handshakes, and the
     * time that they take from each turn of the event loop. */
    MAX_GREETING = 256,
    TICK_MS = 250,
    HELLO_TIMEOUT_MS = 10000,
    CROWDED_HELLO_TIMEOUT_MS = 3000, /* While other connections wait for its place. */
    WRITE_TIMEOUT_S = 20,
    GOODBYE_TIMEOUT_S = 2,
};

struct connection_list {
    TAILQ_HEAD(connection_queue, connection) members;
    size_t count;
};

struct connections {
    struct event_base *base;
    struct wire_uuid store;
    struct connection_handlers handlers;
    struct ports *ports; /* NULL after connections_close_all. */
    struct map by_serial;
    struct map by_host; /* host name -> the serial of the host's latest connection */
    uint64_t last_serial, refusals;
    size_t agent_count;
    struct receive_budget budget;
    /* A new connection is silent, perhaps deferred, and then greeting. */
    struct connection_list silent, deferred, greeting, inside_frame;
    struct event *tick;      /* Pending while the lists have members. */
    struct wire_frame frame; /* All connections parse into this, to reuse its memory. */
};

/* Returns whether a line about this connection may be logged. Anybody who can reach the port can
 * cause lines about connections without an accepted hello, so such lines are rate-limited. */
static bool may_log_about(const struct connection *connection)
{
    static struct log_budget refusal_log = {"refusals on the agents' port"};
    return connection->host || log_budget_take(&refusal_log);
}

static void schedule_tick(struct connections *all)
{
    struct timeval delay = clock_timeval(TICK_MS);
    if (all->silent.count + all->greeting.count + all->inside_frame.count > 0 &&
        !evtimer_pending(all->tick, NULL))
        evtimer_add(all->tick, &delay);
}

/* Moves the connection to one of the lists, or with NULL to none. */
static void watch(struct connection *connection, struct connection_list *list)
{
    if (connection->watch_list == list)
        return;
    if (connection->watch_list) {
        TAILQ_REMOVE(&connection->watch_list->members, connection, watch_link);
        connection->watch_list->count--;
    }
    connection->watch_list = list;
    if (list) {
        TAILQ_INSERT_TAIL(&list->members, connection, watch_link);
        list->count++;
        schedule_tick(connection->all);
    }
}

static bool is_out_of_files(const struct connections *all)
{
    return all->by_serial.count >= ports_max_connections();
}

/* Lets in as many new connections as there is room for. */
static void update_accepting(struct connections *all)
{
    if (!all->ports)
        return;
    ports_set_paused(all->ports, is_out_of_files(all));
    while (all->deferred.count > 0 && all->greeting.count < MAX_GREETING) {
        struct connection *newest = TAILQ_LAST(&all->deferred.members, connection_queue);
        watch(newest, &all->greeting);
        event_active(newest->first_byte, EV_READ, 0);
    }
}

/* Returns how many bytes wait in the kernel for the collector to read them. */
static size_t count_unread(const struct connection *connection)
{
    int bytes = 0;
    return ioctl(event_get_fd(connection->first_byte), FIONREAD, &bytes) == 0 ? (size_t)bytes : 0;
}

static void pause_reading(struct connection *connection)
{
    connection->is_paused = true;
    bufferevent_disable(connection->socket, EV_READ);
    watch(connection, &connection->all->inside_frame);
}

/* The read callback is deferred, so that one handler never runs inside another. It pauses the
 * connection again if that must still wait for something else. */
static void resume_reading(struct connection *connection)
{
    if (!connection->is_paused || connection->share.is_waiting)
        return;
    connection->is_paused = false;
    bufferevent_enable(connection->socket, EV_READ);
    bufferevent_trigger(connection->socket, EV_READ,
                        BEV_TRIG_IGNORE_WATERMARKS | BEV_TRIG_DEFER_CALLBACKS);
}

static void on_granted(struct receive_share *share)
{
    resume_reading(CONTAINER_OF(share, struct connection, share));
}

static void begin_close(struct connection *connection)
{
    struct connections *all = connection->all;
    if (connection->is_closing)
        return;
    connection->is_closing = true;
    watch(connection, NULL);
    receive_budget_release(&all->budget, &connection->share);
    if (!connection->host)
        return;
    all->agent_count--;
    if (!connections_find_host(all, connection->host))
        map_remove(&all->by_host, map_key_of_string(connection->host));
    all->handlers.on_close(all->handlers.context, connection);
}

static void destroy(struct connection *connection)
{
    begin_close(connection);
    map_remove(&connection->all->by_serial, MAP_KEY(connection->serial, 0));
    update_accepting(connection->all);
    int fd = event_get_fd(connection->first_byte);
    event_free(connection->first_byte);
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
        else if (is_idle && what & BEV_EVENT_WRITING)
            log_warning("closing the connection from %s at %s: it does not read its answers",
                        connection->host ?: "an agent", peer);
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
    struct evbuffer *input = bufferevent_get_input(connection->socket);
    evbuffer_drain(input, evbuffer_get_length(input)); /* The budget no longer counts it. */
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
    if (connection->guard && !ports_check_room(all->agent_count, err))
        return error_wrap(err, "%s is refused", host);
    watch(connection, NULL);
    update_accepting(all);
    bufferevent_set_timeouts(connection->socket, &(struct timeval){WIRE_IDLE_TIMEOUT_S, 0},
                             &(struct timeval){WRITE_TIMEOUT_S, 0});
    all->agent_count++;
    connection->host = string_copy(host);
    connection->knows_boosts = DOCUMENT_GET(bool, &frame->message, "knows_boosts");
    map_put(&all->by_host, map_key_of_string(host), connection->serial);
    log_debug("%s connected from %s", host, connection->peer.text);

    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 2);
    pack_bytes_field(&payload, "store", &all->store, sizeof all->store);
    pack_int_field(&payload, "time_ms", clock_wall_ms());
    connection_send(connection, WIRE_WELCOME, &payload);
    all->handlers.on_hello(all->handlers.context, connection);
    return true;
}

static bool handle_message(struct connection *connection, struct wire_frame *frame,
                           struct error *err)
{
    const struct connection_handlers *handlers = &connection->all->handlers;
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

/* Reads from the socket without blocking, until its input buffer holds `bytes`. libevent 2.1 reads
 * only 4 KiB in each turn of its loop, and for a large wire frame those turns cost more than all
 * the other work on it. Errors and the end of the stream are left for libevent to find. */
static void read_up_to(struct connection *connection, size_t bytes)
{
    struct bufferevent *socket = connection->socket;
    struct evbuffer *input = bufferevent_get_input(socket);
    size_t missing = bytes - MIN(evbuffer_get_length(input), bytes);
    size_t unread = missing > 0 && !tls_is_on(socket) ? count_unread(connection) : 0;
    if (unread == 0)
        return;
    evbuffer_unfreeze(input, false);
    struct evbuffer_iovec space;
    size_t wanted = MIN(missing, unread);
    if (evbuffer_reserve_space(input, (ev_ssize_t)wanted, &space, 1) == 1) {
        ssize_t count = recv(bufferevent_getfd(socket), space.iov_base, wanted, MSG_DONTWAIT);
        space.iov_len = (size_t)MAX(count, 0);
        evbuffer_commit_space(input, &space, 1);
    }
    evbuffer_freeze(input, false);
}

static bool has_unread_answers(const struct connection *connection)
{
    return evbuffer_get_length(bufferevent_get_output(connection->socket)) >= MAX_UNSENT_BYTES;
}

static bool may_start_frame(const struct connection *connection)
{
    return connection->batches_in_flight < MAX_BATCHES_IN_FLIGHT &&
           connection->bytes_in_flight < MAX_BYTES_IN_FLIGHT && !has_unread_answers(connection);
}

/* Reads what has arrived of the wire frame, as far as the budget allows. Returns false if the
 * connection must pause. */
static bool take_in_frame(struct connection *connection, size_t frame_bytes)
{
    struct receive_share *share = &connection->share;
    if (share->is_waiting || (share->granted_bytes == 0 && !may_start_frame(connection)))
        return false;
    size_t buffered = evbuffer_get_length(bufferevent_get_input(connection->socket));
    bool needs_room = frame_bytes > MAX(share->granted_bytes, MAX_PING_BYTES) &&
                      buffered >= MIN(frame_bytes, share->granted_bytes + READ_AHEAD_BYTES);
    if (needs_room) {
        size_t arrived = buffered + (buffered < frame_bytes ? count_unread(connection) : 0);
        if (!receive_budget_request(&connection->all->budget, share, frame_bytes, arrived))
            return false;
    }
    read_up_to(connection, MIN(share->granted_bytes, frame_bytes));
    return true;
}

static void wait_for_more(struct connection *connection)
{
    if (!connection->host)
        return;
    bool is_inside_frame = evbuffer_get_length(bufferevent_get_input(connection->socket)) > 0;
    watch(connection, is_inside_frame ? &connection->all->inside_frame : NULL);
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
            if (connection->host && !take_in_frame(connection, frame_bytes)) {
                pause_reading(connection);
                return;
            }
            status = wire_frame_read(input, limit, frame, &err);
        }
        if (status == WIRE_FRAME_INCOMPLETE) {
            wait_for_more(connection);
            return;
        }
        if (status == WIRE_FRAME_BAD || !handle_message(connection, frame, &err)) {
            connection_reject(connection, err.text);
            return;
        }
        receive_budget_release(&connection->all->budget, &connection->share);
    }
}

static void on_answers_sent(struct bufferevent *socket, void *connection)
{
    (void)socket;
    resume_reading(connection);
}

/* Chooses between TLS and plain TCP by the first byte that the agent sends. An agent that uses
 * plain TCP where TLS is required can then still read the goodbye that explains its mistake. */
static void on_first_byte(int fd, short what, void *context)
{
    (void)what;
    struct connection *connection = context;
    struct connections *all = connection->all;
    struct event_base *base = all->base;
    const struct guard *guard = connection->guard;
    if (guard && connection->watch_list == &all->silent && all->greeting.count >= MAX_GREETING) {
        watch(connection, &all->deferred);
        return;
    }
    watch(connection, &all->greeting);
    uint8_t first = 0;
    bool speaks_tls = recv(fd, &first, 1, MSG_PEEK) == 1 && first == TLS_FIRST_BYTE;
    /* An agent that has given up waiting is not worth the cost of a handshake. */
    if (speaks_tls && guard && guard->tls && poll(&(struct pollfd){fd, POLLRDHUP}, 1, 0) == 1) {
        destroy(connection);
        return;
    }
    if (speaks_tls && guard && guard->tls)
        connection->socket = tls_accept(base, guard->tls, fd, guard->settings.tls.ca != NULL);
    else
        connection->socket = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
    if (!connection->socket) {
        destroy(connection);
        return;
    }
    bufferevent_setcb(connection->socket, on_readable, on_answers_sent, on_socket_event,
                      connection);
    bufferevent_enable(connection->socket, EV_READ);
    if (speaks_tls && !tls_is_on(connection->socket))
        connection_reject(connection, "it speaks TLS, but this collector has no --tls-cert");
}

/* The hello has a fixed deadline. With only an idle timeout, an unauthenticated client could keep
 * its connection by sending a byte now and then. */
static void check_greeting(struct connection *connection, bool must_make_room)
{
    connection->greeting_ms += TICK_MS;
    /* A relay, as from a virtual machine, may connect to the Unix socket long before the agent
     * behind it sends hello. */
    bool is_late = connection->greeting_ms >
                   (connection->guard ? HELLO_TIMEOUT_MS : WIRE_IDLE_TIMEOUT_S * 1000);
    bool is_in_the_way = must_make_room && connection->guard &&
                         connection->greeting_ms > CROWDED_HELLO_TIMEOUT_MS &&
                         count_unread(connection) == 0;
    if (!is_late && !is_in_the_way)
        return;
    if (may_log_about(connection))
        log_info("closing the connection from %s: %s", connection->peer.text,
                 is_late ? "it is idle, and has sent no hello"
                         : "it has sent no hello, and other connections are waiting");
    destroy(connection);
}

static void check_pace(struct connection *connection)
{
    struct evbuffer *input = bufferevent_get_input(connection->socket);
    bool is_held_back = connection->is_paused || count_unread(connection) >= READ_AHEAD_BYTES;
    size_t received = evbuffer_get_length(input);
    size_t new_bytes = received - connection->share.received_bytes;
    bool is_chunk_arriving = wire_frame_peek_type(input) == WIRE_CHUNK &&
                             new_bytes >= TRICKLE_BYTES_PER_S * TICK_MS / 1000;
    if ((is_held_back && !has_unread_answers(connection)) || is_chunk_arriving)
        connection->upload_progress_ms = clock_monotonic_ms();
    if (is_held_back || receive_share_keeps_pace(&connection->share, received, TICK_MS))
        return;
    AUTO_FREE char *reason = string_format("it is too slow: it stalled inside a frame after %zu "
                                           "bytes, or sent under %d bytes a second",
                                           received, TRICKLE_BYTES_PER_S);
    connection_reject(connection, reason);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connections *all = context;
    bool needs_files = is_out_of_files(all);
    struct connection *connection, *next;
    for (connection = TAILQ_FIRST(&all->silent.members); connection; connection = next) {
        next = TAILQ_NEXT(connection, watch_link);
        check_greeting(connection, needs_files);
    }
    for (connection = TAILQ_FIRST(&all->greeting.members); connection; connection = next) {
        next = TAILQ_NEXT(connection, watch_link);
        check_greeting(connection, needs_files || all->deferred.count > 0);
    }
    for (connection = TAILQ_FIRST(&all->inside_frame.members); connection; connection = next) {
        next = TAILQ_NEXT(connection, watch_link);
        check_pace(connection);
    }
    for (struct receive_share *share; (share = receive_budget_find_obstacle(&all->budget));) {
        AUTO_FREE char *reason = string_format(
            "it is too slow: it holds %zu bytes of the receive budget, which other agents are "
            "waiting for, and sends under %d bytes a second",
            share->granted_bytes, SLOW_BYTES_PER_S);
        connection_reject(CONTAINER_OF(share, struct connection, share), reason);
    }
    schedule_tick(all);
}

static void on_accept(void *context, int fd, const struct sockaddr *peer, const struct guard *guard)
{
    struct connections *all = context;
    struct connection *connection = NEW(struct connection);
    *connection = (struct connection){
        .serial = ++all->last_serial, .peer = net_format(peer), .guard = guard, .all = all};
    map_put_pointer(&all->by_serial, MAP_KEY(connection->serial, 0), connection);
    net_set_no_delay(fd);
    connection->first_byte = event_new(all->base, fd, EV_READ, on_first_byte, connection);
    event_add(connection->first_byte, NULL);
    watch(connection, &all->silent);
    update_accepting(all);
}

struct connections *connections_create(struct event_base *base, struct wire_uuid store,
                                       const struct connection_handlers *handlers)
{
    struct connections *all = NEW(struct connections);
    *all = (struct connections){.base = base, .store = store, .handlers = *handlers};
    all->ports = ports_create(base, on_accept, all);
    receive_budget_init(&all->budget, on_granted);
    TAILQ_INIT(&all->silent.members);
    TAILQ_INIT(&all->deferred.members);
    TAILQ_INIT(&all->greeting.members);
    TAILQ_INIT(&all->inside_frame.members);
    all->tick = evtimer_new(base, on_tick, all);
    return all;
}

void connections_listen(struct connections *all, int fd, const struct guard *guard)
{
    ports_add(all->ports, fd, guard);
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
    ports_destroy(TAKE(all->ports));
    ARRAY(struct connection *) open = {0};
    MAP_EACH (entry, &all->by_serial)
        ARRAY_PUSH(open, map_pointer(entry->value));
    ARRAY_EACH (connection, open)
        destroy(*connection);
    ARRAY_FREE(open);
}

void connections_destroy(struct connections *all)
{
    event_free(all->tick);
    map_deinit(&all->by_serial);
    map_deinit(&all->by_host);
    wire_frame_deinit(&all->frame);
    free(all);
}

struct connections_status connections_status(const struct connections *all)
{
    return (struct connections_status){
        .open = all->by_serial.count,
        .agents = all->agent_count,
        .waiting = all->budget.waiting_count,
        .reserved_bytes = all->budget.receiving_bytes + all->budget.queued_bytes,
        .refusals = all->refusals,
    };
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

void connections_visit_agents(const struct connections *all,
                              void (*visit)(void *context, struct connection *connection),
                              void *context)
{
    MAP_EACH (entry, &all->by_serial) {
        struct connection *connection = map_pointer(entry->value);
        if (connection->host && !connection->is_closing)
            visit(context, connection);
    }
}

void connection_hold_batch(struct connection *connection, size_t bytes)
{
    connection->batches_in_flight++;
    connection->bytes_in_flight += bytes;
    receive_budget_hold_batch(&connection->all->budget, bytes);
}

void connections_release_batch(struct connections *all, uint64_t serial, size_t bytes)
{
    receive_budget_release_batch(&all->budget, bytes);
    struct connection *connection = connections_find(all, serial);
    if (!connection)
        return;
    connection->batches_in_flight--;
    connection->bytes_in_flight -= bytes;
    resume_reading(connection);
}
