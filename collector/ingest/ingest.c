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

#include "collector/ingest/boosts.h"
#include "collector/ingest/failures.h"
#include "collector/ingest/parking.h"
#include "collector/ingest/uploads.h"
#include "collector/ingest/workers.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

/* A batch waits on disk for its binaries for at most this many times --binary-wait. That is long
 * enough for several agents to fail and for one slow upload. */
#define PARKED_WAIT_FACTOR 10

/* A list of parked batches that is longer is not searched for each new one, only each second. */
#define SHORT_PARKED_LIST 256

/* An agent's clock offset is clamped to this, so that arithmetic on times cannot overflow. */
#define MAX_SKEW_MS (INT64_C(1) << 48)

struct ingest {
    struct ingest_settings settings;
    struct workers workers;
    struct parking parking;
    struct connections *connections;
    struct uploads uploads;
    struct boosts *boosts;
    struct event *tick, *release_parked, *advance_uploads;
    struct ingest_status totals;
    struct log_budget failure_log;
    struct batch_failures failures;
};

void ingest_release_parked_soon(struct ingest *ingest)
{
    event_active(ingest->release_parked, EV_TIMEOUT, 0);
}

struct ingest_status ingest_status(const struct ingest *ingest)
{
    struct ingest_status status = ingest->totals;
    status.connections = connections_status(ingest->connections);
    status.parked_batches = ingest->parking.by_id.count;
    status.wanted_binaries = ingest->uploads.by_id.count;
    return status;
}

struct boosts *ingest_boosts(const struct ingest *ingest)
{
    return ingest->boosts;
}

/* Logs why a batch failed. This is rate-limited, because one fault can make every batch fail. */
static void log_task_error(struct ingest *ingest, const struct task *task)
{
    if (!ingest->workers.is_stopping && log_budget_take(&ingest->failure_log))
        log_warning("%s", task->err.text);
}

static void send_ack(struct connection *connection, const struct task *task)
{
    static const enum wire_ack_status statuses[BATCH_OUTCOME_COUNT] = {
        [BATCH_STORED] = WIRE_ACK_STORED,
        [BATCH_PARKED] = WIRE_ACK_STORED,
        [BATCH_DUPLICATE] = WIRE_ACK_DUPLICATE,
        [BATCH_REFUSED] = WIRE_ACK_REFUSED,
    };
    bool is_refused = task->outcome == BATCH_REFUSED;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, is_refused ? 4 : 3);
    batch_id_pack(&payload, &task->id);
    pack_uint_field(&payload, "status", statuses[task->outcome]);
    if (is_refused)
        pack_string_field(&payload, "reason", task->err.text);
    connection_send(connection, WIRE_ACK, &payload);
}

static void finish_agent_batch(struct ingest *ingest, const struct task *task)
{
    ingest->totals.batches[task->outcome]++;
    ingest->totals.batch_bytes += task->raw.body.size;
    /* A worker writes a waiting batch's file before the store can tell that the batch is a
     * duplicate. After BATCH_FAILED the file is kept, because a second copy of the batch may rely
     * on it. If none does, the collector deletes the file at its next start, or when the batch has
     * been sent again and stored. */
    if (task->outcome == BATCH_DUPLICATE || task->outcome == BATCH_STORED)
        parking_delete_stray_file(&ingest->parking, &task->id);

    struct connection *connection = connections_find(ingest->connections, task->connection_serial);
    if (connection && task->outcome != BATCH_FAILED)
        send_ack(connection, task);
    if (task->outcome == BATCH_FAILED || task->outcome == BATCH_REFUSED) {
        if (connection)
            connection_reject(connection, task->err.text);
        else
            log_task_error(ingest, task);
    }
    connections_release_batch(ingest->connections, task->connection_serial, task->raw.body.size);
}

static void on_task_done(void *context, const struct task *task)
{
    struct ingest *ingest = context;
    const struct sample_batch *batch = &task->output.batch.model;
    if (task->outcome == BATCH_FAILED && !ingest->workers.is_stopping) {
        bool keeps_failing = batch_failures_add(&ingest->failures, &task->id, &task->err);
        if (keeps_failing && ingest->settings.on_failure)
            ingest->settings.on_failure(ingest->settings.context);
    } else if (task->outcome == BATCH_STORED || task->outcome == BATCH_PARKED) {
        batch_failures_reset(&ingest->failures);
    }
    if (task->outcome == BATCH_STORED && task->store_job.batch) {
        ingest->totals.stored_samples += batch->samples.count - task->store_job.surplus_samples;
        ingest->totals.surplus_samples += task->store_job.surplus_samples;
        ARRAY_EACH (loss, batch->losses)
            ingest->totals.lost_samples += loss->count;
    }
    /* Binaries are requested before the batch is acknowledged, because an agent that has finished
     * sampling exits after its last acknowledgement. */
    ARRAY_EACH (binary, task->output.missing)
        if (binary->is_offered)
            uploads_offer(&ingest->uploads, &binary->ref, task->connection_serial,
                          batch->host.name);
    if (task->outcome == BATCH_PARKED)
        parking_add(&ingest->parking, &task->id, task->raw.body.size, &task->output);

    if (!task->is_parked) {
        finish_agent_batch(ingest, task);
    } else if (task->outcome == BATCH_FAILED) {
        parking_retry_later(&ingest->parking, &task->id);
        log_task_error(ingest, task);
    } else if (task->outcome != BATCH_PARKED) {
        parking_delete(&ingest->parking, &task->id);
    }
    /* A new batch's binary may have arrived while it was being parked. */
    bool is_list_short = ingest->parking.by_id.count <= SHORT_PARKED_LIST;
    if (task->is_parked || (task->outcome == BATCH_PARKED && is_list_short))
        ingest_release_parked_soon(ingest);
}

static bool submit_agent_batch(struct ingest *ingest, struct connection *connection,
                               struct document *message, struct error *err)
{
    struct task task = {.affinity = map_key_of_string(connection->host).low,
                        .connection_serial = connection->serial,
                        .options = {.may_wait = true, .accepts_offers = true}};
    if (!batch_id_read(message, &task.id) || message->mistyped)
        return error_set(err, ERROR_INPUT, "malformed batch: it has no valid run and sequence");
    /* A client certificate proves the agent's host name, so its batches must use that name. */
    if (connection->guard && connection->guard->settings.tls.ca)
        task.options.required_host = string_copy(connection->host);
    int64_t skew_ms = DOCUMENT_GET(int, message, "skew_ms");
    task.raw.skew_ms = MAX(MIN(skew_ms, MAX_SKEW_MS), -MAX_SKEW_MS);
    task.raw.arrival_time = store_date_batch(ingest->settings.store, &task.raw.skew_ms);
    struct cursor body = DOCUMENT_GET(bytes, message, "body");
    buffer_append(&task.raw.body, body.at, body.left);
    connection_hold_batch(connection, task.raw.body.size);
    workers_submit(&ingest->workers, &task);
    return true;
}

static void submit_parked_batch(void *workers, const struct batch_id *id, uint64_t host_hash,
                                const struct process_options *options)
{
    struct task task = {.id = *id, .affinity = host_hash, .is_parked = true, .options = *options};
    workers_submit(workers, &task);
}

static bool on_message(void *context, struct connection *connection, struct wire_frame *frame,
                       struct error *err)
{
    struct ingest *ingest = context;
    if (frame->type == WIRE_BATCH)
        return submit_agent_batch(ingest, connection, &frame->message, err);
    if (frame->type == WIRE_CHUNK || frame->type == WIRE_UNAVAILABLE)
        return uploads_handle_message(&ingest->uploads, connection, frame, err);
    if (frame->type == WIRE_BOOSTED)
        return boosts_handle_answer(ingest->boosts, connection, &frame->message, err);
    return true; /* A newer agent may send types that this release does not know. */
}

/* The hellos of one turn of the event loop share one pass over the uploads. */
static void on_hello(void *context, struct connection *connection)
{
    struct ingest *ingest = context;
    boosts_handle_hello(ingest->boosts, connection);
    event_active(ingest->advance_uploads, EV_TIMEOUT, 0);
}

static void on_advance_uploads(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    uploads_advance(&ingest->uploads, true);
}

static void on_close(void *context, struct connection *connection)
{
    struct ingest *ingest = context;
    uploads_handle_close(&ingest->uploads, connection);
    boosts_handle_close(ingest->boosts, connection);
}

static void on_release_parked(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    if (!ingest->workers.is_stopping)
        parking_release_due(&ingest->parking, submit_parked_batch, &ingest->workers);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct ingest *ingest = context;
    uploads_advance(&ingest->uploads, true);
    catalog_maintain(ingest->settings.catalog);
    batch_failures_tend(&ingest->failures);
    boosts_expire(ingest->boosts);
    ingest_release_parked_soon(ingest);
}

struct ingest *ingest_create(const struct ingest_settings *settings, struct error *err)
{
    struct ingest *ingest = NEW(struct ingest);
    if (!parking_init(&ingest->parking, settings->store, settings->catalog, settings->parking_dir,
                      settings->max_parked_bytes, PARKED_WAIT_FACTOR * settings->binary_wait_ms,
                      err)) {
        parking_deinit(&ingest->parking);
        free(ingest);
        return NULL;
    }
    ingest->settings = *settings;
    ingest->failure_log.subject = "failures to store a batch";
    ingest->failures.warnings = store_warnings(settings->store);
    workers_init(&ingest->workers, &ingest->settings, &ingest->parking, on_task_done, ingest);
    struct connection_handlers handlers = {on_hello, on_message, on_close, ingest};
    ingest->connections =
        connections_create(settings->base, store_uuid(settings->store), &handlers);
    uploads_init(&ingest->uploads, &ingest->settings, ingest->connections);
    ingest->boosts = boosts_create(ingest->connections);
    ingest->release_parked = event_new(settings->base, -1, 0, on_release_parked, ingest);
    ingest->advance_uploads = event_new(settings->base, -1, 0, on_advance_uploads, ingest);
    ingest->tick = event_new(settings->base, -1, EV_PERSIST, on_tick, ingest);
    event_add(ingest->tick, &(struct timeval){1, 0});
    ingest_release_parked_soon(ingest);
    return ingest;
}

void ingest_destroy(struct ingest *ingest)
{
    if (!ingest)
        return;
    ingest->workers.is_stopping = true;
    store_stop_holding(ingest->settings.store);
    connections_close_all(ingest->connections);
    while (ingest->workers.tasks_in_flight > 0 || ingest->uploads.at_intake_count > 0)
        event_base_loop(ingest->settings.base, EVLOOP_ONCE);
    event_free(ingest->tick);
    event_free(ingest->release_parked);
    event_free(ingest->advance_uploads);
    uploads_deinit(&ingest->uploads);
    boosts_destroy(ingest->boosts);
    connections_destroy(ingest->connections);
    workers_deinit(&ingest->workers);
    parking_deinit(&ingest->parking);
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
    if (connections_status(ingest->connections).open > 0)
        return false;
    uploads_advance(&ingest->uploads, false);
    return ingest->workers.tasks_in_flight == 0 && ingest->parking.by_id.count == 0 &&
           ingest->uploads.by_id.count == 0;
}
