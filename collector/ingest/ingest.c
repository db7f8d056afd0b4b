/* This file connects the parts of the folder, and decides what each outcome of a batch leads to.
 *
 *   connection.c --- batch ---> workers.c ---> processor.c    bytes to samples
 *        ^   |                   |  ^    \---> the store's writer
 *        |   | chunks            v  |
 *   want |   v                 parking.c    batches that wait for a binary
 *       uploads.c ---> the intake, which checks a file and adds it to the catalog
 *
 * Only processor.c looks inside a batch. The other files move its bytes and act on its outcome.
 *
 * A batch is acknowledged only when it is on disk, either as samples or as a parked file. If the
 * collector cannot get it there, the connection is closed without an acknowledgement, and the agent
 * sends the batch again. */
#include "collector/ingest/ingest.h"

#include "collector/ingest/parking.h"
#include "collector/ingest/uploads.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

/* A batch stays parked for at most this many times --binary-wait. That is long enough for several
 * agents to fail and for one slow upload. */
enum {
    PARKED_WAIT_FACTOR = 10
};

/* An agent's skew is clamped to this, so that arithmetic on times cannot overflow. */
#define MAX_SKEW_MS (INT64_C(1) << 48)

struct ingest {
    struct ingest_settings settings;
    struct workers *workers;
    struct parking *parking;
    struct connections *connections;
    struct uploads *uploads;
    struct event *tick, *release_parked;
    struct ingest_status totals;
    bool is_stopping;
};

void ingest_release_parked_soon(struct ingest *ingest)
{
    event_active(ingest->release_parked, EV_TIMEOUT, 0);
}

struct ingest_status ingest_status(const struct ingest *ingest)
{
    struct ingest_status status = ingest->totals;
    status.connections = connections_status(ingest->connections);
    status.parked_batches = parking_count(ingest->parking);
    status.wanted_binaries = uploads_wanted_count(ingest->uploads);
    return status;
}

/* Does what every finished task needs, whether its batch came from an agent or from parking. */
static void record_result(struct ingest *ingest, const struct task *task,
                          const struct task_result *result)
{
    const struct process_output *output = &result->output;
    if (result->outcome == BATCH_STORED) {
        ingest->totals.stored_samples += output->sample_count;
        ingest->totals.lost_samples += output->lost_count;
    }
    ARRAY_EACH (binary, output->missing)
        if (binary->is_offered)
            uploads_offer(ingest->uploads, binary, task->connection_serial, output->host);
    if (result->outcome == BATCH_PARKED) {
        parking_add(ingest->parking, &task->id, task->raw.body.size, output);
        ingest_release_parked_soon(ingest);
    }
}

static void send_ack(struct connection *connection, const struct batch_id *id,
                     const struct task_result *result)
{
    static const enum wire_ack_status statuses[BATCH_OUTCOME_COUNT] = {
        [BATCH_STORED] = WIRE_ACK_STORED,
        [BATCH_PARKED] = WIRE_ACK_STORED,
        [BATCH_DUPLICATE] = WIRE_ACK_DUPLICATE,
        [BATCH_REFUSED] = WIRE_ACK_REFUSED,
    };
    bool is_refused = result->outcome == BATCH_REFUSED;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, is_refused ? 4 : 3);
    batch_id_pack(&payload, id);
    pack_uint_field(&payload, "status", statuses[result->outcome]);
    if (is_refused)
        pack_string_field(&payload, "reason", result->err.text);
    connection_send(connection, WIRE_ACK, &payload);
}

static void on_agent_batch_done(void *context, const struct task *task,
                                const struct task_result *result)
{
    struct ingest *ingest = context;
    enum batch_outcome outcome = result->outcome;
    ingest->totals.batches[outcome]++;
    ingest->totals.batch_bytes += task->raw.body.size;
    /* Binaries are requested before the ack is sent, because a finished agent leaves after it. */
    record_result(ingest, task, result);
    /* A worker parks a batch before the store can tell that it is a duplicate. After a failure the
     * file is kept, because a second copy of the batch may rely on it. If none does, the collector
     * deletes the file at its next start. */
    if (outcome == BATCH_DUPLICATE)
        parking_delete_stray_file(ingest->parking, &task->id);

    struct connection *connection = connections_find(ingest->connections, task->connection_serial);
    if (connection && outcome != BATCH_FAILED)
        send_ack(connection, &task->id, result);
    if (outcome == BATCH_FAILED || outcome == BATCH_REFUSED) {
        if (connection)
            connection_reject(connection, result->err.text);
        else if (!ingest->is_stopping)
            log_warning("%s", result->err.text);
    }
    connections_release_batch(ingest->connections, task->connection_serial, task->raw.body.size);
}

static void on_parked_batch_done(void *context, const struct task *task,
                                 const struct task_result *result)
{
    struct ingest *ingest = context;
    record_result(ingest, task, result);
    if (result->outcome == BATCH_FAILED) {
        parking_retry_later(ingest->parking, &task->id);
        if (!ingest->is_stopping)
            log_warning("%s", result->err.text);
    } else if (result->outcome != BATCH_PARKED) {
        parking_delete(ingest->parking, &task->id);
    }
    ingest_release_parked_soon(ingest);
}

static bool submit_agent_batch(struct ingest *ingest, struct connection *connection,
                               struct document *message, struct error *err)
{
    struct task task = {
        .affinity = map_key_of_string(connection->host).low,
        .connection_serial = connection->serial,
        .options = {.may_wait = true, .accepts_offers = true},
        .done = on_agent_batch_done,
        .context = ingest,
    };
    if (!batch_id_read(message, &task.id) || message->mistyped)
        return error_set(err, ERROR_INPUT, "malformed batch: it has no valid run and sequence");
    /* With client certificates, the host name in hello has been verified. */
    if (connection->guard && connection->guard->settings.tls.ca)
        task.options.required_host = connection->host;
    int64_t skew_ms = DOCUMENT_GET(int, message, "skew_ms");
    task.raw.skew_ms = MAX(MIN(skew_ms, MAX_SKEW_MS), -MAX_SKEW_MS);
    task.raw.arrival_time = clock_wall_s();
    struct cursor body = DOCUMENT_GET(bytes, message, "body");
    buffer_append(&task.raw.body, body.at, body.left);
    connection_hold_batch(connection, task.raw.body.size);
    workers_submit(ingest->workers, &task);
    return true;
}

static void submit_parked_batch(void *context, const struct batch_id *id, uint64_t host_hash,
                                const struct process_options *options)
{
    struct ingest *ingest = context;
    struct task task = {
        .id = *id,
        .affinity = host_hash,
        .is_parked = true,
        .options = *options,
        .done = on_parked_batch_done,
        .context = ingest,
    };
    workers_submit(ingest->workers, &task);
}

static bool on_message(void *context, struct connection *connection, struct wire_frame *frame,
                       struct error *err)
{
    struct ingest *ingest = context;
    switch (frame->type) {
    case WIRE_BATCH:
        return submit_agent_batch(ingest, connection, &frame->message, err);
    case WIRE_CHUNK:
    case WIRE_UNAVAILABLE:
        return uploads_handle_message(ingest->uploads, connection, frame, err);
    default:
        return true; /* A newer agent may send types that this release does not know. */
    }
}

static void on_hello(void *context, struct connection *connection)
{
    (void)connection;
    struct ingest *ingest = context;
    uploads_advance(ingest->uploads, true);
}

static void on_close(void *context, struct connection *connection)
{
    struct ingest *ingest = context;
    uploads_handle_close(ingest->uploads, connection);
}

static void on_release_parked(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    if (!ingest->is_stopping)
        parking_release_due(ingest->parking, submit_parked_batch, ingest);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    uploads_advance(ingest->uploads, true);
    catalog_maintain(ingest->settings.catalog);
    ingest_release_parked_soon(ingest);
}

struct ingest *ingest_create(const struct ingest_settings *settings, struct error *err)
{
    struct parking *parking =
        parking_create(settings->store, settings->catalog, settings->parking_dir,
                       PARKED_WAIT_FACTOR * settings->binary_wait_ms, err);
    if (!parking)
        return NULL;
    struct ingest *ingest = NEW(struct ingest);
    ingest->settings = *settings;
    ingest->parking = parking;
    ingest->workers = workers_create(&(struct workers_settings){
        .base = settings->base,
        .store = settings->store,
        .catalog = settings->catalog,
        .files_dir = settings->files_dir,
        .parking_dir = settings->parking_dir,
        .count = settings->worker_count,
    });
    struct connection_handlers handlers = {
        .on_hello = on_hello, .on_message = on_message, .on_close = on_close, .context = ingest};
    ingest->connections =
        connections_create(settings->base, store_uuid(settings->store), &handlers);
    ingest->uploads = uploads_create(&(struct uploads_settings){
        .base = settings->base,
        .connections = ingest->connections,
        .catalog = settings->catalog,
        .intake = settings->intake,
        .timeout_ms = settings->binary_wait_ms,
    });
    ingest->release_parked = event_new(settings->base, -1, 0, on_release_parked, ingest);
    ingest->tick = event_new(settings->base, -1, EV_PERSIST, on_tick, ingest);
    event_add(ingest->tick, &(struct timeval){1, 0});
    ingest_release_parked_soon(ingest);
    return ingest;
}

void ingest_destroy(struct ingest *ingest)
{
    if (!ingest)
        return;
    ingest->is_stopping = true;
    workers_stop(ingest->workers);
    connections_close_all(ingest->connections);
    while (workers_are_busy(ingest->workers) || uploads_are_busy(ingest->uploads))
        event_base_loop(ingest->settings.base, EVLOOP_ONCE);
    event_free(ingest->tick);
    event_free(ingest->release_parked);
    uploads_destroy(ingest->uploads);
    connections_destroy(ingest->connections);
    workers_destroy(ingest->workers);
    parking_destroy(ingest->parking);
    free(ingest);
}

void ingest_listen(struct ingest *ingest, int fd, const struct guard *guard)
{
    connections_listen(ingest->connections, fd, guard);
}

void ingest_reauthorize_agents(struct ingest *ingest)
{
    connections_reauthorize(ingest->connections);
}

bool ingest_finish(struct ingest *ingest)
{
    if (connections_count(ingest->connections) > 0)
        return false;
    uploads_advance(ingest->uploads, false);
    return !workers_are_busy(ingest->workers) && parking_count(ingest->parking) == 0 &&
           uploads_wanted_count(ingest->uploads) == 0;
}
