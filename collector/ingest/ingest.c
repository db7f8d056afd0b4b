#include "collector/ingest/ingest.h"

#include "collector/ingest/parking.h"
#include "collector/ingest/uploads.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

/* A batch waits through several agents' failures and a slow upload, but not for ever. */
enum {
    PARKED_WAIT_FACTOR = 10
};

#define MAX_SKEW_MS (INT64_C(1) << 48)

struct ingest {
    struct ingest_settings settings;
    struct workers *workers;
    struct parking *parking;
    struct connections *connections;
    struct uploads *uploads;
    struct event *tick, *release;
    size_t tasks_in_flight;
    struct ingest_status totals;
    bool stopping;
};

static void send_ack(struct connection *connection, const struct task *task)
{
    bool refused = task->outcome == BATCH_REFUSED;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, refused ? 4 : 3);
    batch_id_pack(&payload, &task->id);
    pack_uint_field(&payload, "status",
                    refused                            ? WIRE_ACK_REFUSED
                    : task->outcome == BATCH_DUPLICATE ? WIRE_ACK_DUPLICATE
                                                       : WIRE_ACK_STORED);
    if (refused)
        pack_string_field(&payload, "reason", task->err.text);
    connection_send(connection, WIRE_ACK, &payload);
}

static void answer(struct ingest *ingest, struct task *task)
{
    struct connection *connection = connections_find(ingest->connections, task->connection_serial);
    if (task->outcome == BATCH_REFUSED && task->err.kind != ERROR_USAGE)
        error_wrap(&task->err, "malformed batch");
    if (connection && task->outcome != BATCH_FAILED)
        send_ack(connection, task);
    if (task->outcome == BATCH_FAILED || task->outcome == BATCH_REFUSED) {
        if (connection)
            connection_reject(connection, task->err.text);
        else if (!ingest->stopping)
            log_warning("%s", task->err.text);
    }
}

void ingest_review_parked(struct ingest *ingest)
{
    event_active(ingest->release, EV_TIMEOUT, 0);
}

static void count_task(struct ingest_status *totals, const struct task *task)
{
    if (!task->is_parked) {
        totals->batches[task->outcome]++;
        totals->batch_bytes += task->body.size;
    }
    if (task->outcome != BATCH_STORED || !task->job.batch)
        return;
    totals->stored_samples += task->batch.sample_count;
    ARRAY_EACH (loss, task->batch.unwound.losses)
        totals->lost_samples += loss->count;
}

struct ingest_status ingest_status(const struct ingest *ingest)
{
    struct ingest_status status = ingest->totals;
    status.connections = connections_status(ingest->connections);
    status.parked_batches = parking_count(ingest->parking);
    status.wanted_binaries = uploads_wanted_count(ingest->uploads);
    return status;
}

static void on_task_back(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct task *task = context;
    struct ingest *ingest = task->context;
    ingest->tasks_in_flight--;
    count_task(&ingest->totals, task);
    /* Before the ack, after which an agent that is done may leave. */
    ARRAY_EACH (wanted, task->wanted)
        if (wanted->offered)
            uploads_offer(ingest->uploads, wanted, task->connection_serial,
                          task->batch.unwound.host.name);
    parking_note(ingest->parking, task);
    answer(ingest, task);
    if (!task->is_parked)
        connections_release_batch(ingest->connections, task->connection_serial, task->body.size);
    if (task->is_parked || task->outcome == BATCH_PARKED)
        ingest_review_parked(ingest);
    task_destroy(task);
}

static void on_task_done(struct task *task)
{
    const struct ingest *ingest = task->context;
    event_base_once(ingest->settings.base, -1, EV_TIMEOUT, on_task_back, task, NULL);
}

static void submit(void *context, struct task *task)
{
    struct ingest *ingest = context;
    task->done = on_task_done;
    task->context = ingest;
    ingest->tasks_in_flight++;
    workers_submit(ingest->workers, task);
}

static bool receive_batch(struct ingest *ingest, struct connection *connection,
                          struct document *message, struct error *err)
{
    struct batch_id id;
    if (!batch_id_read(message, &id) || message->mistyped)
        return error_set(err, ERROR_INPUT, "malformed batch: it has no valid run and sequence");
    int64_t skew_ms = DOCUMENT_GET(int, message, "skew_ms");
    struct cursor body = DOCUMENT_GET(bytes, message, "body");
    struct task *task = NEW(struct task);
    *task = (struct task){
        .id = id,
        .affinity = map_key_of_string(connection->host).low,
        .connection_serial = connection->serial,
        .may_wait = true,
        .offers_binaries = true,
        .skew_ms = MAX(MIN(skew_ms, MAX_SKEW_MS), -MAX_SKEW_MS),
        .arrival_time = clock_wall_s(),
    };
    if (connection->guard && connection->guard->settings.tls.ca)
        task->certified_host = string_copy(connection->host);
    buffer_append(&task->body, body.at, body.left);
    connection_hold_batch(connection, task->body.size);
    submit(ingest, task);
    return true;
}

static bool on_frame(void *context, struct connection *connection, struct wire_frame *frame,
                     struct error *err)
{
    struct ingest *ingest = context;
    switch (frame->type) {
    case WIRE_BATCH:
        return receive_batch(ingest, connection, &frame->message, err);
    case WIRE_CHUNK:
    case WIRE_UNAVAILABLE:
        return uploads_handle_frame(ingest->uploads, connection, frame, err);
    default:
        return true; /* From a later release. */
    }
}

static void on_greeted(void *context, struct connection *connection)
{
    (void)connection;
    struct ingest *ingest = context;
    uploads_review(ingest->uploads, true);
}

static void on_closed(void *context, struct connection *connection)
{
    struct ingest *ingest = context;
    uploads_note_closed(ingest->uploads, connection);
}

static void on_release(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    if (!ingest->stopping)
        parking_release(ingest->parking, submit, ingest);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    uploads_review(ingest->uploads, true);
    catalog_maintain(ingest->settings.catalog);
    ingest_review_parked(ingest);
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
        .store = settings->store,
        .catalog = settings->catalog,
        .files_dir = settings->files_dir,
        .parking_dir = settings->parking_dir,
        .count = settings->worker_count,
    });
    ingest->connections =
        connections_create(settings->base, store_uuid(settings->store),
                           &(struct connection_handlers){on_greeted, on_frame, on_closed, ingest});
    ingest->uploads = uploads_create(&(struct uploads_settings){
        .base = settings->base,
        .connections = ingest->connections,
        .catalog = settings->catalog,
        .intake = settings->intake,
        .patience_ms = settings->binary_wait_ms,
    });
    ingest->release = event_new(settings->base, -1, 0, on_release, ingest);
    ingest->tick = event_new(settings->base, -1, EV_PERSIST, on_tick, ingest);
    event_add(ingest->tick, &(struct timeval){1, 0});
    ingest_review_parked(ingest);
    return ingest;
}

void ingest_destroy(struct ingest *ingest)
{
    if (!ingest)
        return;
    ingest->stopping = true;
    workers_stop(ingest->workers);
    connections_close_all(ingest->connections);
    while (ingest->tasks_in_flight > 0 || uploads_busy(ingest->uploads))
        event_base_loop(ingest->settings.base, EVLOOP_ONCE);
    event_free(ingest->tick);
    event_free(ingest->release);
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

void ingest_review_agents(struct ingest *ingest)
{
    connections_review(ingest->connections);
}

bool ingest_finish(struct ingest *ingest)
{
    if (connections_count(ingest->connections) > 0)
        return false;
    uploads_review(ingest->uploads, false);
    return ingest->tasks_in_flight == 0 && parking_count(ingest->parking) == 0 &&
           uploads_wanted_count(ingest->uploads) == 0;
}
