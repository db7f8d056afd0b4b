#include "agent/uplink/uplink.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <sys/random.h>

#include "agent/uplink/route.h"
#include "agent/uplink/uploads.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/net/net.h"
#include "shared/wire/framing.h"

/* Writing stops at the first mark, and goes on once the socket has taken all but the second. */
#define OUTPUT_HIGH_BYTES (256 * KIB)
#define OUTPUT_LOW_BYTES (64 * KIB)
#define SOCKET_WRITE_BYTES MIB

enum {
    MAX_IN_FLIGHT = 16,
    WELCOME_TIMEOUT_MS = 10000,
    PING_INTERVAL_MS = 30000,
    SILENCE_TIMEOUT_MS = WIRE_IDLE_TIMEOUT_S * 1000,
    MAX_SKEW_ROUND_TRIP_MS = 2000, /* A slower answer says little about the collector's clock. */
    FIRST_BACKOFF_MS = 100,
    HURRIED_BACKOFF_MS = 1000,
    MAX_BACKOFF_MS = 30000,
    REVIEW_INTERVAL_MS = 1000,
    ACK_PATIENCE_MS = 20000,
    HURRIED_ACK_PATIENCE_MS = 2000,
    ABANDON_AFTER_MS = 10 * 60 * 1000,
    FIRST_MOVE_PAUSE_MS = 4000,
    MAX_MOVE_PAUSE_MS = 5 * 60 * 1000,
    QUIET_MS = 250, /* A request for a binary may follow the answer to a batch. */
};

struct uplink {
    struct uplink_setup setup;
    struct uploads *uploads;
    struct event *wake, *retry_timer, *ping_timer, *review_timer, *move_timer;
    uint64_t batch_bytes, stored_batches, duplicate_batches;

    /* Finding a collector. */
    struct route route;
    int64_t backoff_ms, max_backoff_ms;
    struct error problem, last_cause;
    bool has_complained, is_hurried;
    bool is_searching; /* For the store of stranded batches; other collectors are passed by. */
    int64_t next_search_ms, search_pause_ms;
    int64_t move_pause_ms;

    /* The connection. */
    struct bufferevent *connection;
    bool is_welcome;
    struct wire_uuid store;
    int64_t asked_time_ms; /* On our wall clock: when we last invited the collector to tell its. */
    int64_t skew_ms;
    int64_t heard_ms;
    uint64_t awaited_batch;
    int64_t awaited_since_ms, ack_patience_ms;
    unsigned resend_count;
};

static void start_timer(struct event *timer, int64_t delay_ms)
{
    struct timeval delay = clock_timeval(delay_ms);
    evtimer_add(timer, &delay);
}

static struct evbuffer *output_of(const struct uplink *uplink)
{
    return bufferevent_get_output(uplink->connection);
}

static void close_connection(struct uplink *uplink)
{
    if (uplink->connection)
        bufferevent_free(TAKE(uplink->connection));
    uplink->is_welcome = false;
    uplink->awaited_batch = uplink->resend_count = 0;
    evtimer_del(uplink->ping_timer);
    evtimer_del(uplink->review_timer);
    evtimer_del(uplink->move_timer);
    uploads_cancel(uplink->uploads);
    spool_rewind(uplink->setup.spool);
}

/* Between half and all of the delay, so that a fleet does not act in step. */
static int64_t jittered(int64_t delay_ms)
{
    uint16_t jitter = 0;
    getentropy(&jitter, sizeof jitter);
    return delay_ms / 2 + delay_ms / 2 * jitter / UINT16_MAX;
}

static int64_t next_backoff_ms(struct uplink *uplink)
{
    uplink->backoff_ms = MIN(MAX(2 * uplink->backoff_ms, FIRST_BACKOFF_MS), uplink->max_backoff_ms);
    return jittered(uplink->backoff_ms);
}

static void start_over(struct uplink *uplink)
{
    close_connection(uplink);
    route_restart(&uplink->route);
    start_timer(uplink->retry_timer, 0);
}

static void end_search(struct uplink *uplink)
{
    uplink->is_searching = false;
    uplink->search_pause_ms =
        MIN(MAX(2 * uplink->search_pause_ms, REVIEW_INTERVAL_MS), uplink->max_backoff_ms);
    uplink->next_search_ms = clock_monotonic_ms() + uplink->search_pause_ms;
}

/* After the last collector, the agent settles for the first that works. */
static void search_on(struct uplink *uplink)
{
    close_connection(uplink);
    if (!route_advance(&uplink->route))
        end_search(uplink);
    start_timer(uplink->retry_timer, 0);
}

/* Goes on to the next address, then the next collector, and after a pause to the first again. */
static void fail_over(struct uplink *uplink, const char *reason)
{
    const struct uplink_setup *setup = &uplink->setup;
    error_set(&uplink->problem, ERROR_SYSTEM, "%s: %s", route_name(&uplink->route), reason);
    if (uplink->is_searching) {
        search_on(uplink);
        return;
    }
    bool was_connected = uplink->is_welcome;
    if (uploads_pending(uplink->uploads) > 0)
        log_warning(
            "%zu uploads were cut short; the collector asks again when it next sees those binaries",
            uploads_pending(uplink->uploads));
    close_connection(uplink);
    if (was_connected) {
        route_restart(&uplink->route);
        uplink->move_pause_ms = FIRST_MOVE_PAUSE_MS;
    }
    bool has_tried_all = was_connected || !route_advance(&uplink->route);
    log_write(has_tried_all && !uplink->has_complained ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG,
              "%s the collector at %s; keeping samples and trying again",
              was_connected ? "lost" : "cannot reach", uplink->problem.text);
    uplink->has_complained |= has_tried_all;
    start_timer(uplink->retry_timer, has_tried_all ? next_backoff_ms(uplink) : 0);
    if (has_tried_all && setup->on_attempt)
        setup->on_attempt(setup->context);
}

/* A refusal needs somebody to act, so each new one is logged even in the middle of an outage. */
static void fail_over_with_cause(struct uplink *uplink, const struct error *cause)
{
    if (uplink->is_searching) {
        search_on(uplink);
        return;
    }
    if (strcmp(cause->text, uplink->last_cause.text) != 0)
        log_warning("cannot use the collector at %s: %s", route_name(&uplink->route), cause->text);
    uplink->last_cause = *cause;
    uplink->has_complained = true;
    fail_over(uplink, cause->text);
}

static bool write_next_batch(struct uplink *uplink)
{
    struct spool *spool = uplink->setup.spool;
    if (spool_status(spool).in_flight >= MAX_IN_FLIGHT)
        return false;
    struct batch_id id;
    SCOPED_BUFFER body = {0};
    if (!spool_next(spool, &uplink->store, &id, &body))
        return false;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 4);
    batch_id_pack(&payload, &id);
    pack_int_field(&payload, "skew_ms", uplink->skew_ms);
    pack_bytes_field(&payload, "body", body.data, body.size);
    wire_frame_write(output_of(uplink), WIRE_BATCH, &payload);
    uplink->batch_bytes += WIRE_HEADER_BYTES + payload.size;
    return true;
}

/* Batches go first: an upload can be long, and can wait. */
static void fill_output(struct uplink *uplink)
{
    while (uplink->is_welcome && evbuffer_get_length(output_of(uplink)) < OUTPUT_HIGH_BYTES) {
        if (write_next_batch(uplink))
            continue;
        if (!uploads_write_next(uplink->uploads, output_of(uplink)))
            return;
        uplink->setup.on_progress(uplink->setup.context);
    }
}

static void expect_input_within(struct uplink *uplink, int64_t timeout_ms)
{
    struct timeval timeout = clock_timeval(timeout_ms);
    bufferevent_set_timeouts(uplink->connection, &timeout, &timeout);
}

static void measure_skew(struct uplink *uplink, struct document *message)
{
    int64_t round_trip_ms = clock_wall_ms() - uplink->asked_time_ms;
    int64_t their_time_ms = DOCUMENT_GET(int, message, "time_ms");
    if (their_time_ms > 0 && round_trip_ms >= 0 && round_trip_ms <= MAX_SKEW_ROUND_TRIP_MS)
        uplink->skew_ms = uplink->asked_time_ms + round_trip_ms / 2 - their_time_ms;
}

static bool handle_welcome(struct uplink *uplink, struct document *message, struct error *err)
{
    if (!wire_uuid_read(message, "store", &uplink->store))
        return error_set(err, ERROR_INPUT, "its welcome names no store");
    if (uplink->is_searching && !spool_awaits_store(uplink->setup.spool, &uplink->store))
        return error_set(err, ERROR_INPUT, "it has another database");
    if (uplink->is_searching)
        end_search(uplink);
    log_write(uplink->has_complained ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG,
              "connected to the collector at %s", route_name(&uplink->route));
    uplink->is_welcome = true;
    uplink->has_complained = false;
    uplink->problem = uplink->last_cause = (struct error){0};
    measure_skew(uplink, message);
    expect_input_within(uplink, SILENCE_TIMEOUT_MS);
    start_timer(uplink->ping_timer, PING_INTERVAL_MS);
    if (uplink->setup.on_attempt)
        uplink->setup.on_attempt(uplink->setup.context);
    start_timer(uplink->review_timer, REVIEW_INTERVAL_MS);
    start_timer(uplink->move_timer, jittered(uplink->move_pause_ms));
    return true;
}

static void handle_ack(struct uplink *uplink, struct document *message)
{
    struct batch_id id;
    uint64_t code = DOCUMENT_GET(uint, message, "status");
    enum wire_ack_status status = (enum wire_ack_status)MIN(code, WIRE_ACK_REFUSED);
    if (!batch_id_read(message, &id) || !spool_answer(uplink->setup.spool, &id, status))
        return;
    uplink->stored_batches += status == WIRE_ACK_STORED;
    uplink->duplicate_batches += status == WIRE_ACK_DUPLICATE;
    if (status == WIRE_ACK_REFUSED)
        log_warning("the collector refused a batch, whose samples count as lost: %s",
                    DOCUMENT_GET(string, message, "reason"));
    else
        uplink->backoff_ms = 0; /* Not on a mere welcome, or a sick collector would be hammered. */
    uplink->setup.on_progress(uplink->setup.context);
}

static bool handle_frame(struct uplink *uplink, struct wire_frame *frame, struct error *err)
{
    struct document *message = &frame->message;
    if (frame->type == WIRE_GOODBYE)
        return error_set(err, ERROR_SYSTEM, "it said: %s", DOCUMENT_GET(string, message, "reason"));
    if (!uplink->is_welcome)
        return frame->type != WIRE_WELCOME || handle_welcome(uplink, message, err);

    struct binary_id id = DOCUMENT_GET(id, message, "id");
    switch (frame->type) {
    case WIRE_ACK:
        handle_ack(uplink, message);
        break;
    case WIRE_WANT:
        uploads_want(uplink->uploads, &id, output_of(uplink));
        break;
    case WIRE_RECEIVED:
        uploads_received(uplink->uploads, &id, DOCUMENT_GET(string, message, "error"));
        uplink->setup.on_progress(uplink->setup.context);
        break;
    case WIRE_PONG:
        measure_skew(uplink, message);
        break;
    default:
        break;
    }
    if (evbuffer_get_length(output_of(uplink)) > WIRE_MAX_FRAME_BYTES)
        return error_set(err, ERROR_INPUT, "it asks for more than it reads");
    return true;
}

static void on_readable(struct bufferevent *connection, void *context)
{
    struct uplink *uplink = context;
    struct evbuffer *input = bufferevent_get_input(connection);
    SCOPED(wire_frame) frame = {0};
    struct error err;
    enum wire_frame_status status;
    uplink->heard_ms = clock_monotonic_ms();
    do
        status = wire_frame_read(input, WIRE_MAX_FRAME_BYTES, &frame, &err);
    while (status == WIRE_FRAME_READY && handle_frame(uplink, &frame, &err));
    if (status == WIRE_FRAME_INCOMPLETE)
        fill_output(uplink);
    else
        fail_over_with_cause(uplink, &err);
}

static void on_writable(struct bufferevent *connection, void *context)
{
    (void)connection;
    fill_output(context);
}

static void send_hello(struct uplink *uplink)
{
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 3);
    pack_string_field(&payload, "token", credentials_token(uplink->setup.credentials));
    pack_string_field(&payload, "host", uplink->setup.host);
    pack_string_field(&payload, "agent_version", FARSTACK_VERSION);
    wire_frame_write(output_of(uplink), WIRE_HELLO, &payload);
    uplink->asked_time_ms = clock_wall_ms();
}

static void on_connection_event(struct bufferevent *connection, short what, void *context)
{
    struct error err;
    if (what & BEV_EVENT_CONNECTED)
        send_hello(context);
    else if (tls_find_failure(connection, &err))
        fail_over_with_cause(context, &err);
    else if (what & BEV_EVENT_TIMEOUT)
        fail_over(context, "it does not answer");
    else
        fail_over(context, what & BEV_EVENT_EOF ? "it closed the connection" : strerror(errno));
}

/* The socket is our own because libevent's would hide why a connection fails at once. */
static bool start_connecting(struct uplink *uplink, struct error *err)
{
    const struct net_address *address = route_take(&uplink->route, err);
    if (!address)
        return false;
    AUTO_CLOSE fd =
        socket(address->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (connect(fd, (const struct sockaddr *)&address->storage, address->length) != 0 &&
                   errno != EINPROGRESS))
        return error_set(err, ERROR_SYSTEM, "%s", strerror(errno));
    net_set_no_delay(fd);
    uploads_set_local(uplink->uploads, address->storage.ss_family == AF_UNIX);
    struct bufferevent *connection = credentials_connect(
        uplink->setup.credentials, uplink->setup.base, file_take(&fd), route_name(&uplink->route));
    uplink->connection = connection;
    bufferevent_setcb(connection, on_readable, on_writable, on_connection_event, uplink);
    bufferevent_setwatermark(connection, EV_WRITE, OUTPUT_LOW_BYTES, 0);
    bufferevent_set_max_single_write(connection, SOCKET_WRITE_BYTES);
    expect_input_within(uplink, WELCOME_TIMEOUT_MS);
    bufferevent_enable(connection, EV_READ | EV_WRITE);
    return true;
}

static void on_retry(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    struct error err;
    if (!start_connecting(uplink, &err))
        fail_over(uplink, err.text);
}

static void on_ping(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 0);
    wire_frame_write(output_of(uplink), WIRE_PING, &payload);
    uplink->asked_time_ms = clock_wall_ms();
}

/* An answer can go missing on a connection that lives on. A collector that is merely slow must not
 * be buried in copies, so each time the patience doubles. */
static void resend_if_overdue(struct uplink *uplink, int64_t now_ms)
{
    uint64_t oldest = spool_oldest_in_flight(uplink->setup.spool);
    if (!oldest || oldest != uplink->awaited_batch || evbuffer_get_length(output_of(uplink)) > 0) {
        uplink->awaited_batch = oldest;
        uplink->awaited_since_ms = now_ms;
    } else if (now_ms - uplink->awaited_since_ms >= uplink->ack_patience_ms
                                                        << uplink->resend_count) {
        log_debug("sending unanswered batches again");
        uplink->resend_count++;
        uplink->awaited_since_ms = now_ms;
        spool_rewind(uplink->setup.spool);
    }
}

static bool is_idle(const struct uplink *uplink)
{
    return spool_status(uplink->setup.spool).in_flight == 0 &&
           uploads_pending(uplink->uploads) == 0;
}

/* Batches that another store left unanswered can go nowhere else, and it may be back at any
 * address. So an idle agent leaves a working collector now and then to greet them all. */
static void search_for_store(struct uplink *uplink, size_t stranded, int64_t now_ms)
{
    if (stranded == 0)
        uplink->search_pause_ms = 0;
    if (stranded == 0 || now_ms < uplink->next_search_ms || !is_idle(uplink))
        return;
    if (!route_has_other(&uplink->route)) {
        end_search(uplink);
        return;
    }
    log_debug("looking for the collector that left %zu batches unanswered", stranded);
    uplink->is_searching = true;
    start_over(uplink);
}

/* Evens the load out again after a collector has come back, or a new one has joined. */
static void on_move(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    if (uplink->is_hurried)
        return;
    if (!is_idle(uplink) || clock_monotonic_ms() - uplink->heard_ms < QUIET_MS) {
        start_timer(uplink->move_timer, jittered(QUIET_MS));
        return;
    }
    uplink->move_pause_ms = MIN(2 * uplink->move_pause_ms, MAX_MOVE_PAUSE_MS);
    if (route_has_better(&uplink->route))
        start_over(uplink);
    else
        start_timer(uplink->move_timer, jittered(uplink->move_pause_ms));
}

static void on_review(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    int64_t now_ms = clock_monotonic_ms();
    size_t stranded =
        spool_review_stranded(uplink->setup.spool, &uplink->store, now_ms, ABANDON_AFTER_MS);
    resend_if_overdue(uplink, now_ms);
    fill_output(uplink);
    search_for_store(uplink, stranded, now_ms);
    if (spool_status(uplink->setup.spool).batches == 0)
        evtimer_del(uplink->review_timer); /* The next batch starts it again. */
}

static void on_wake(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    spool_settle(uplink->setup.spool);
    if (uplink->is_welcome && !evtimer_pending(uplink->review_timer, NULL))
        start_timer(uplink->review_timer, REVIEW_INTERVAL_MS);
    fill_output(uplink);
}

struct uplink *uplink_create(const struct uplink_setup *setup)
{
    struct uplink *uplink = NEW(struct uplink);
    uplink->setup = *setup;
    uplink->uploads = uploads_create(setup->binaries);
    uplink->route = (struct route){setup->collectors, setup->collector_count, setup->host};
    uplink->move_pause_ms = FIRST_MOVE_PAUSE_MS;
    uplink->max_backoff_ms = MAX_BACKOFF_MS;
    uplink->ack_patience_ms = ACK_PATIENCE_MS;
    error_set(&uplink->problem, ERROR_SYSTEM, "%s: it does not answer", setup->collectors[0]);
    uplink->wake = event_new(setup->base, -1, 0, on_wake, uplink);
    uplink->retry_timer = evtimer_new(setup->base, on_retry, uplink);
    uplink->ping_timer = event_new(setup->base, -1, EV_PERSIST, on_ping, uplink);
    uplink->review_timer = event_new(setup->base, -1, EV_PERSIST, on_review, uplink);
    uplink->move_timer = evtimer_new(setup->base, on_move, uplink);
    start_timer(uplink->retry_timer, 0);
    return uplink;
}

void uplink_destroy(struct uplink *uplink)
{
    if (!uplink)
        return;
    close_connection(uplink);
    event_free(uplink->wake);
    event_free(uplink->retry_timer);
    event_free(uplink->ping_timer);
    event_free(uplink->review_timer);
    event_free(uplink->move_timer);
    uploads_destroy(uplink->uploads);
    route_deinit(&uplink->route);
    free(uplink);
}

void uplink_wake(struct uplink *uplink)
{
    event_active(uplink->wake, 0, 0);
}

void uplink_hurry(struct uplink *uplink)
{
    uplink->is_hurried = true;
    uplink->max_backoff_ms = HURRIED_BACKOFF_MS;
    uplink->ack_patience_ms = HURRIED_ACK_PATIENCE_MS;
    uplink->next_search_ms = 0;
    if (!uplink->connection)
        start_timer(uplink->retry_timer, 0);
}

struct uplink_status uplink_status(const struct uplink *uplink)
{
    return (struct uplink_status){uplink->batch_bytes,
                                  uploads_sent_bytes(uplink->uploads),
                                  uploads_pending(uplink->uploads),
                                  uplink->stored_batches,
                                  uplink->duplicate_batches,
                                  uplink->has_complained,
                                  uplink->problem.text};
}
