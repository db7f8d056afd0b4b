/* A connection starts when the agent sends HELLO and the collector replies with WELCOME, which
 * names the collector's store. The agent then keeps up to MAX_IN_FLIGHT batches unacknowledged, and
 * sends chunks of requested binaries whenever it has no batch to send. schema/wire.md specifies the
 * messages.
 *
 * The agent changes collectors for three reasons:
 *
 * - Failover. When a connection fails, the agent tries the next address of its route. After the
 *   last address it pauses, with exponential backoff.
 * - Rebalancing. An idle agent checks now and then whether a collector that it prefers is up.
 * - Searching. Batches that are pinned to another store cannot be sent to this collector, so an
 *   idle agent connects to each address in turn to look for that store. */
#include "agent/uplink/uplink.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/random.h>

#include "agent/uplink/uploads.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/wire/framing.h"

/* The uplink stops filling its output buffer at the high mark, and resumes at the low mark. */
#define OUTPUT_HIGH_BYTES (256 * KIB)
#define OUTPUT_LOW_BYTES (64 * KIB)
#define SOCKET_WRITE_BYTES MIB

enum {
    MAX_IN_FLIGHT = 16,
    WELCOME_TIMEOUT_MS = 10000,
    PING_INTERVAL_MS = 30000,
    SILENCE_TIMEOUT_MS = WIRE_IDLE_TIMEOUT_S * 1000,
    MAX_CLOCK_ROUND_TRIP_MS = 2000, /* A slower reply does not replace an earlier measurement. */
    FIRST_BACKOFF_MS = 100,
    HURRIED_BACKOFF_MS = 1000,
    MAX_BACKOFF_MS = 30000,
    SPOOL_CHECK_INTERVAL_MS = 1000,
    ACK_TIMEOUT_MS = 20000,
    HURRIED_ACK_TIMEOUT_MS = 2000,
    STRANDED_TIMEOUT_MS = 10 * 60 * 1000,
    FIRST_REBALANCE_PAUSE_MS = 4000,
    MAX_REBALANCE_PAUSE_MS = 5 * 60 * 1000,
    /* The uplink does not count as idle this soon after a message, because the collector may follow
     * an acknowledgement with a request for a binary. */
    QUIET_MS = 250,
};

struct uplink {
    struct uplink_setup setup;
    struct uploads *uploads;
    struct event *wake, *retry_timer, *ping_timer, *spool_timer, *rebalance_timer;
    struct uplink_status status; /* The function uplink_status adds the fields kept elsewhere. */

    /* These fields are for finding a collector. */
    struct route route;
    int64_t backoff_ms, max_backoff_ms;
    struct error problem, last_cause;
    bool has_warned, is_hurried, has_measured_clock;
    /* The uplink is looking for the collector whose database has left batches unacknowledged, and
     * skips other collectors. */
    bool is_searching;
    int64_t next_search_ms, search_pause_ms, rebalance_pause_ms;

    /* These fields describe the current connection. */
    struct bufferevent *connection;
    bool is_ready; /* The collector has sent WELCOME. */
    struct wire_uuid store;
    /* The host's uptime at our last HELLO or PING. The reply carries the collector's time. */
    int64_t request_uptime_ms;
    int64_t last_input_ms;
    size_t undelivered_at_ping;
    uint64_t awaited_batch; /* The oldest batch in flight, as spool_oldest_in_flight returned it. */
    int64_t awaited_since_ms, ack_timeout_ms;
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

/* Returns how many bytes have yet to reach the collector's host, with those in the kernel. */
static size_t count_undelivered(const struct uplink *uplink)
{
    int in_kernel = 0;
    ioctl(bufferevent_getfd(uplink->connection), SIOCOUTQ, &in_kernel);
    return evbuffer_get_length(output_of(uplink)) + (size_t)in_kernel;
}

static void close_connection(struct uplink *uplink)
{
    if (uplink->connection)
        bufferevent_free(TAKE(uplink->connection));
    uplink->is_ready = false;
    uplink->awaited_batch = uplink->resend_count = 0;
    evtimer_del(uplink->ping_timer);
    evtimer_del(uplink->spool_timer);
    evtimer_del(uplink->rebalance_timer);
    uploads_cancel(uplink->uploads);
    spool_rewind(uplink->setup.spool);
}

/* Returns a random time between half and all of the delay, so that agents do not act in unison. */
static int64_t jittered(int64_t delay_ms)
{
    uint16_t jitter = 0;
    getentropy(&jitter, sizeof jitter);
    return delay_ms / 2 + delay_ms / 2 * jitter / UINT16_MAX;
}

static void restart_route(struct uplink *uplink)
{
    close_connection(uplink);
    route_restart(&uplink->route);
    start_timer(uplink->retry_timer, 0);
}

static void end_search(struct uplink *uplink)
{
    uplink->is_searching = false;
    uplink->search_pause_ms =
        MIN(MAX(2 * uplink->search_pause_ms, SPOOL_CHECK_INTERVAL_MS), uplink->max_backoff_ms);
    uplink->next_search_ms = clock_monotonic_ms() + uplink->search_pause_ms;
}

/* Tries the next address in the search for the database that left batches unacknowledged. After the
 * last address, the agent uses any collector. */
static void continue_search(struct uplink *uplink)
{
    close_connection(uplink);
    if (!route_advance(&uplink->route))
        end_search(uplink);
    start_timer(uplink->retry_timer, 0);
}

/* Closes the connection and schedules the next attempt. After a failed attempt, the next address is
 * tried at once. After the last address or a lost connection, the first follows after a backoff. */
static void fail_over(struct uplink *uplink, const char *reason)
{
    error_set(&uplink->problem, ERROR_SYSTEM, "%s: %s", route_name(&uplink->route), reason);
    if (uplink->is_searching) {
        continue_search(uplink);
        return;
    }
    bool was_connected = uplink->is_ready;
    if (uploads_pending(uplink->uploads) > 0)
        log_warning(
            "%zu uploads were cut short; the collector asks again when it next sees those binaries",
            uploads_pending(uplink->uploads));
    close_connection(uplink);
    if (was_connected) {
        route_restart(&uplink->route);
        uplink->rebalance_pause_ms = FIRST_REBALANCE_PAUSE_MS;
    }
    bool has_tried_all = was_connected || !route_advance(&uplink->route);
    log_write(has_tried_all && !uplink->has_warned ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG,
              "%s the collector at %s; keeping samples and trying again",
              was_connected ? "lost" : "cannot reach", uplink->problem.text);
    uplink->has_warned |= has_tried_all;
    if (has_tried_all)
        uplink->backoff_ms =
            MIN(MAX(2 * uplink->backoff_ms, FIRST_BACKOFF_MS), uplink->max_backoff_ms);
    start_timer(uplink->retry_timer, has_tried_all ? jittered(uplink->backoff_ms) : 0);
    if (has_tried_all && uplink->setup.on_attempt)
        uplink->setup.on_attempt(uplink->setup.context);
}

/* Fails over after a TLS or protocol error, or a refusal. An operator must fix these, so each new
 * cause is logged even if the outage has already been reported. */
static void fail_over_with_cause(struct uplink *uplink, const struct error *cause)
{
    if (uplink->is_searching) {
        continue_search(uplink);
        return;
    }
    if (strcmp(cause->text, uplink->last_cause.text) != 0)
        log_warning("cannot use the collector at %s: %s", route_name(&uplink->route), cause->text);
    uplink->last_cause = *cause;
    uplink->has_warned = true;
    fail_over(uplink, cause->text);
}

static bool write_next_batch(struct uplink *uplink)
{
    struct spool *spool = uplink->setup.spool;
    struct batch_id id;
    int64_t skew_ms;
    SCOPED_BUFFER body = {0};
    if (spool_status(spool).in_flight >= MAX_IN_FLIGHT ||
        !spool_next(spool, &uplink->store, &id, &skew_ms, &body))
        return false;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 4);
    batch_id_pack(&payload, &id);
    pack_int_field(&payload, "skew_ms", skew_ms);
    pack_bytes_field(&payload, "body", body.data, body.size);
    wire_frame_write(output_of(uplink), WIRE_BATCH, &payload);
    uplink->status.batch_bytes += WIRE_HEADER_BYTES + payload.size;
    return true;
}

static bool write_next_boost_answer(struct uplink *uplink)
{
    SCOPED_BUFFER payload = {0};
    if (!uplink->setup.boosts || !boost_queue_take_answer(uplink->setup.boosts, &payload))
        return false;
    wire_frame_write(output_of(uplink), WIRE_BOOSTED, &payload);
    return true;
}

/* A user waits for the answers to boosts, so they go first. Batches come next, because an upload
 * can take long and is not urgent. */
static void fill_output(struct uplink *uplink)
{
    while (uplink->is_ready && evbuffer_get_length(output_of(uplink)) < OUTPUT_HIGH_BYTES) {
        if (write_next_boost_answer(uplink) || write_next_batch(uplink))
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

/* Estimates when this host booted by the collector's clock, assuming that the collector read its
 * clock halfway through the round trip. */
static void measure_clock(struct uplink *uplink, struct document *message)
{
    int64_t round_trip_ms = clock_uptime_ms() - uplink->request_uptime_ms;
    int64_t collector_time_ms = DOCUMENT_GET(int, message, "time_ms");
    if (collector_time_ms <= 0 ||
        (uplink->has_measured_clock && round_trip_ms > MAX_CLOCK_ROUND_TRIP_MS))
        return;
    uplink->has_measured_clock = true;
    spool_set_collector_boot(uplink->setup.spool,
                             collector_time_ms - round_trip_ms / 2 - uplink->request_uptime_ms);
}

static bool handle_welcome(struct uplink *uplink, struct document *message, struct error *err)
{
    if (!wire_uuid_read(message, "store", &uplink->store))
        return error_set(err, ERROR_INPUT, "its welcome names no store");
    if (uplink->is_searching && !spool_awaits_store(uplink->setup.spool, &uplink->store))
        return error_set(err, ERROR_INPUT, "it has another database");
    if (uplink->is_searching)
        end_search(uplink);
    log_write(uplink->has_warned ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG,
              "connected to the collector at %s", route_name(&uplink->route));
    uplink->is_ready = true;
    uplink->has_warned = false;
    uplink->problem = uplink->last_cause = (struct error){0};
    measure_clock(uplink, message);
    if (uplink->setup.boosts)
        boost_queue_note_reconnection(uplink->setup.boosts);
    expect_input_within(uplink, SILENCE_TIMEOUT_MS);
    start_timer(uplink->ping_timer, PING_INTERVAL_MS);
    if (uplink->setup.on_attempt)
        uplink->setup.on_attempt(uplink->setup.context);
    start_timer(uplink->spool_timer, SPOOL_CHECK_INTERVAL_MS);
    start_timer(uplink->rebalance_timer, jittered(uplink->rebalance_pause_ms));
    return true;
}

/* The sampler cannot ask the spool itself, because the spool's lock is held during disk writes. */
static void report_backlog(struct uplink *uplink)
{
    if (uplink->setup.boosts)
        boost_queue_set_backlog(uplink->setup.boosts, spool_is_half_full(uplink->setup.spool));
}

static void handle_ack(struct uplink *uplink, struct document *message)
{
    struct batch_id id;
    uint64_t code = DOCUMENT_GET(uint, message, "status");
    enum wire_ack_status status = (enum wire_ack_status)MIN(code, WIRE_ACK_REFUSED);
    if (!batch_id_read(message, &id) || !spool_acknowledge(uplink->setup.spool, &id, status))
        return;
    report_backlog(uplink);
    uplink->status.stored_batches += status == WIRE_ACK_STORED;
    uplink->status.duplicate_batches += status == WIRE_ACK_DUPLICATE;
    if (status == WIRE_ACK_REFUSED)
        log_warning("the collector refused a batch, whose samples count as lost: %s",
                    DOCUMENT_GET(string, message, "reason"));
    else
        /* Only an acknowledgement resets the backoff. If a welcome did, agents would reconnect
         * rapidly to a collector that accepts connections but cannot store anything. */
        uplink->backoff_ms = 0;
    uplink->setup.on_progress(uplink->setup.context);
}

static bool handle_boost(struct uplink *uplink, struct document *message, struct error *err)
{
    SCOPED(boost) boost = {0};
    if (!boost_read(&boost, message, err))
        return false;
    if (uplink->setup.boosts && boost_queue_add(uplink->setup.boosts, &boost))
        return true;
    /* The agent imports, only checks its setup, or has stopped sampling. */
    struct boost_answer answer = {boost.duration_ms ? BOOST_NO_MATCH : BOOST_CANCELLED};
    SCOPED_BUFFER payload = {0};
    boost_pack(&boost, &answer, &payload);
    wire_frame_write(output_of(uplink), WIRE_BOOSTED, &payload);
    return true;
}

static bool handle_message(struct uplink *uplink, struct wire_frame *frame, struct error *err)
{
    struct document *message = &frame->message;
    if (frame->type == WIRE_GOODBYE)
        return error_set(err, ERROR_SYSTEM, "it said: %s", DOCUMENT_GET(string, message, "reason"));
    if (!uplink->is_ready)
        return frame->type != WIRE_WELCOME || handle_welcome(uplink, message, err);

    struct binary_id id = DOCUMENT_GET(id, message, "id");
    id.fingerprint = DOCUMENT_GET(uint, message, "fingerprint");
    if (frame->type == WIRE_ACK) {
        handle_ack(uplink, message);
    } else if (frame->type == WIRE_WANT) {
        uploads_request(uplink->uploads, &id, output_of(uplink));
    } else if (frame->type == WIRE_RECEIVED) {
        uploads_received(uplink->uploads, &id, DOCUMENT_GET(string, message, "error"));
        uplink->setup.on_progress(uplink->setup.context);
    } else if (frame->type == WIRE_PONG) {
        measure_clock(uplink, message);
    } else if (frame->type == WIRE_BOOST && !handle_boost(uplink, message, err)) {
        return false;
    }
    return evbuffer_get_length(output_of(uplink)) <= WIRE_MAX_FRAME_BYTES ||
           error_set(err, ERROR_INPUT, "it asks for more than it reads");
}

static void on_readable(struct bufferevent *connection, void *context)
{
    struct uplink *uplink = context;
    struct evbuffer *input = bufferevent_get_input(connection);
    SCOPED(wire_frame) frame = {0};
    struct error err;
    enum wire_frame_status status;
    uplink->last_input_ms = clock_monotonic_ms();
    do
        status = wire_frame_read(input, WIRE_MAX_FRAME_BYTES, &frame, &err);
    while (status == WIRE_FRAME_READY && handle_message(uplink, &frame, &err));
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
    pack_map(&payload, 4);
    pack_string_field(&payload, "token", uplink->setup.credentials->token);
    pack_string_field(&payload, "host", uplink->route.host);
    pack_string_field(&payload, "agent_version", FARSTACK_VERSION);
    pack_bool_field(&payload, "knows_boosts", true);
    wire_frame_write(output_of(uplink), WIRE_HELLO, &payload);
    uplink->request_uptime_ms = clock_uptime_ms();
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

/* We call connect ourselves, because bufferevent_socket_connect hides an immediate errno. */
static void on_retry(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct uplink *uplink = context;
    struct error err;
    const struct net_address *address = route_take(&uplink->route, &err);
    if (!address) {
        fail_over(uplink, err.text);
        return;
    }
    AUTO_CLOSE fd =
        socket(address->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (connect(fd, (const struct sockaddr *)&address->storage, address->length) != 0 &&
                   errno != EINPROGRESS)) {
        fail_over(uplink, strerror(errno));
        return;
    }
    net_set_no_delay(fd);
    uplink->uploads->is_local = address->storage.ss_family == AF_UNIX;
    struct bufferevent *connection = credentials_connect(
        uplink->setup.credentials, uplink->setup.base, file_take(&fd), route_name(&uplink->route));
    uplink->connection = connection;
    bufferevent_setcb(connection, on_readable, on_writable, on_connection_event, uplink);
    bufferevent_setwatermark(connection, EV_WRITE, OUTPUT_LOW_BYTES, 0);
    bufferevent_set_max_single_write(connection, SOCKET_WRITE_BYTES);
    expect_input_within(uplink, WELCOME_TIMEOUT_MS);
    bufferevent_enable(connection, EV_READ | EV_WRITE);
}

static void on_ping(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    /* On a slow link, no answer can come until a large batch has gone through. */
    size_t undelivered = count_undelivered(uplink);
    if (undelivered > 0 && undelivered < uplink->undelivered_at_ping)
        expect_input_within(uplink, SILENCE_TIMEOUT_MS);
    uplink->undelivered_at_ping = undelivered;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 0);
    wire_frame_write(output_of(uplink), WIRE_PING, &payload);
    uplink->request_uptime_ms = clock_uptime_ms();
}

/* Sends the batches in flight again if the oldest has waited too long, since an acknowledgement can
 * be lost on a connection that stays open. The timeout doubles with each resend, so that a slow
 * collector is not flooded with copies. */
static void resend_if_overdue(struct uplink *uplink, int64_t now_ms)
{
    uint64_t oldest = spool_oldest_in_flight(uplink->setup.spool);
    int64_t timeout_ms = uplink->ack_timeout_ms << uplink->resend_count;
    if (!oldest || oldest != uplink->awaited_batch || evbuffer_get_length(output_of(uplink)) > 0) {
        uplink->awaited_batch = oldest;
        uplink->awaited_since_ms = now_ms;
    } else if (now_ms - uplink->awaited_since_ms >= timeout_ms && count_undelivered(uplink) == 0) {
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

/* Moves to a collector that this host prefers, which evens out the load after a collector
 * starts. */
static void on_rebalance(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    if (uplink->is_hurried)
        return;
    if (!is_idle(uplink) || clock_monotonic_ms() - uplink->last_input_ms < QUIET_MS) {
        start_timer(uplink->rebalance_timer, jittered(QUIET_MS));
        return;
    }
    uplink->rebalance_pause_ms = MIN(2 * uplink->rebalance_pause_ms, MAX_REBALANCE_PAUSE_MS);
    if (route_has_better(&uplink->route))
        restart_route(uplink);
    else
        start_timer(uplink->rebalance_timer, jittered(uplink->rebalance_pause_ms));
}

/* Runs once a second while the spool has batches. It handles those that are still unacknowledged,
 * whether they were sent to this collector's database or to another. */
static void on_spool_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    int64_t now_ms = clock_monotonic_ms();
    size_t stranded =
        spool_expire_stranded(uplink->setup.spool, &uplink->store, now_ms, STRANDED_TIMEOUT_MS);
    resend_if_overdue(uplink, now_ms);
    fill_output(uplink);

    /* The database that these batches were sent to may have come back at any address. */
    if (stranded == 0) {
        uplink->search_pause_ms = 0;
    } else if (now_ms >= uplink->next_search_ms && is_idle(uplink)) {
        uplink->is_searching = route_has_other(&uplink->route);
        if (uplink->is_searching) {
            log_debug("looking for the collector that left %zu batches unanswered", stranded);
            restart_route(uplink);
        } else {
            end_search(uplink);
        }
    }
    if (spool_status(uplink->setup.spool).batches == 0)
        evtimer_del(uplink->spool_timer); /* on_wake restarts the timer for the next batch. */
}

static void on_wake(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct uplink *uplink = context;
    spool_flush(uplink->setup.spool);
    report_backlog(uplink);
    if (uplink->is_ready && !evtimer_pending(uplink->spool_timer, NULL))
        start_timer(uplink->spool_timer, SPOOL_CHECK_INTERVAL_MS);
    fill_output(uplink);
}

struct uplink *uplink_create(const struct uplink_setup *setup)
{
    struct uplink *uplink = NEW(struct uplink);
    uplink->setup = *setup;
    uplink->uploads = uploads_create(setup->binaries);
    uplink->route = setup->route;
    uplink->rebalance_pause_ms = FIRST_REBALANCE_PAUSE_MS;
    uplink->max_backoff_ms = MAX_BACKOFF_MS;
    uplink->ack_timeout_ms = ACK_TIMEOUT_MS;
    error_set(&uplink->problem, ERROR_SYSTEM, "%s: it does not answer", route_name(&setup->route));
    uplink->wake = event_new(setup->base, -1, 0, on_wake, uplink);
    uplink->retry_timer = evtimer_new(setup->base, on_retry, uplink);
    uplink->ping_timer = event_new(setup->base, -1, EV_PERSIST, on_ping, uplink);
    uplink->spool_timer = event_new(setup->base, -1, EV_PERSIST, on_spool_timer, uplink);
    uplink->rebalance_timer = evtimer_new(setup->base, on_rebalance, uplink);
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
    event_free(uplink->spool_timer);
    event_free(uplink->rebalance_timer);
    uploads_destroy(uplink->uploads);
    route_restart(&uplink->route);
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
    uplink->ack_timeout_ms = HURRIED_ACK_TIMEOUT_MS;
    uplink->next_search_ms = 0;
    if (!uplink->connection)
        start_timer(uplink->retry_timer, 0);
}

struct uplink_status uplink_status(const struct uplink *uplink)
{
    struct uplink_status status = uplink->status;
    status.binary_bytes = uplink->uploads->sent_bytes;
    status.pending_uploads = uploads_pending(uplink->uploads);
    status.has_tried_all = uplink->has_warned;
    status.problem = uplink->problem.text;
    return status;
}
