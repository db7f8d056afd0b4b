/* Each missing binary that some agent has offered has one struct upload, in one of three states:
 *
 * - No request is out, because the agents that offered the binary are disconnected.
 * - A request (the wire message `want`) is out on one connection, and chunks may be arriving.
 * - The whole file has arrived, and the intake is checking it on the intake's own thread.
 *
 * When an agent fails to supply the file, its offer is dropped and the next agent gets the request.
 * If the file does not fit, no agent is asked. A request cannot be withdrawn, so the remaining
 * chunks are discarded, and show how much room the file needs.
 *
 * The upload ends when the catalog needs no file from an agent any more, or no offer is left. */
#include "collector/ingest/uploads.h"

#include <inttypes.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    MAX_OFFERS = 8,
    MAX_FAILED_BINARIES = 4096,
    RETRY_FAILED_MS = 10 * 60 * 1000,
};

struct offer {
    uint64_t connection_serial;
    char *host;
};

struct upload {
    TAILQ_ENTRY(upload) link;
    struct binary_id id;
    char *name;
    /* The agents that can upload the binary. While a request is out, it went to the first one. */
    ARRAY(struct offer) offers;
    uint64_t requested_serial; /* The connection that was asked for the file, or 0. */
    int64_t since_ms;          /* When the request was sent, or when the wait for an agent began. */
    uint64_t received_bytes;
    bool is_at_intake, is_accepted, is_refused;
    struct incoming_file file;
    struct error failure; /* Why the latest attempt failed. */
    struct uploads *uploads;
};

/* Returns the connection that was asked for the file, or NULL if there is none or it has closed. */
static struct connection *find_sender(const struct upload *upload)
{
    return connections_find(upload->uploads->connections, upload->requested_serial);
}

static void cancel_request(struct upload *upload)
{
    struct connection *sender = find_sender(upload);
    if (sender && sender->receiving == upload)
        sender->receiving = NULL;
    intake_abandon(&upload->file);
    upload->requested_serial = upload->received_bytes = 0;
    upload->is_refused = false;
    upload->since_ms = clock_monotonic_ms();
}

static void delete_upload(struct uploads *uploads, struct upload *upload)
{
    cancel_request(upload);
    TAILQ_REMOVE(&uploads->in_progress, upload, link);
    map_remove(&uploads->by_id, binary_id_key(&upload->id));
    ARRAY_EACH (offer, upload->offers)
        free(offer->host);
    ARRAY_FREE(upload->offers);
    free(upload->name);
    free(upload);
}

/* Ends the upload and frees it. If the catalog still expects the file from an agent, the catalog
 * records the latest failure and stops waiting. */
static void finish_upload(struct uploads *uploads, struct upload *upload)
{
    catalog_give_up_on_agents(uploads->settings->catalog, &upload->id, upload->failure.text);
    delete_upload(uploads, upload);
}

static void drop_offer(struct upload *upload, size_t index)
{
    free(upload->offers.items[index].host);
    upload->offers.items[index] = upload->offers.items[--upload->offers.count];
}

static void pack_id(struct buffer *payload, const struct binary_id *id)
{
    pack_bytes_field(payload, "id", id->bytes, id->size);
    pack_uint_field(payload, "fingerprint", id->fingerprint);
}

/* Asks the agent at `index` in upload->offers for the file, and moves that entry to the front. */
static void send_request(struct upload *upload, size_t index, struct connection *connection)
{
    struct offer first = upload->offers.items[0];
    upload->offers.items[0] = upload->offers.items[index];
    upload->offers.items[index] = first;
    upload->requested_serial = connection->serial;
    upload->since_ms = clock_monotonic_ms();
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 2);
    pack_id(&payload, &upload->id);
    connection_send(connection, WIRE_WANT, &payload);
}

/* Sends a request to a connected agent that has offered the binary. If there is none, it either
 * leaves the upload waiting for an agent to reconnect, or finishes the upload, which frees it. */
static void request_from_any_agent(struct uploads *uploads, struct upload *upload,
                                   bool wait_for_reconnect)
{
    bool is_needed = catalog_awaits_agent(uploads->settings->catalog, &upload->id);
    for (size_t i = upload->offers.count; is_needed && i-- > 0;) {
        const struct offer *offer = &upload->offers.items[i];
        struct connection *connection =
            connections_find(uploads->connections, offer->connection_serial);
        if (!connection)
            connection = connections_find_host(uploads->connections, offer->host);
        if (!connection)
            continue;
        uint64_t retry_at_ms = map_get(&connection->failed_binaries, binary_id_key(&upload->id));
        if ((int64_t)retry_at_ms <= clock_monotonic_ms()) {
            send_request(upload, i, connection);
            return;
        }
        drop_offer(upload, i);
    }
    if (is_needed && upload->offers.count > 0) {
        if (wait_for_reconnect &&
            clock_monotonic_ms() - upload->since_ms < uploads->settings->binary_wait_ms)
            return;
        error_set(&upload->failure, ERROR_TIMEOUT, "%s went away before it had uploaded it",
                  upload->offers.items[0].host);
    }
    finish_upload(uploads, upload);
}

/* Logs upload->failure, and asks another agent for the file. This may free the upload. */
static void try_next_agent(struct uploads *uploads, struct upload *upload)
{
    struct connection *sender = find_sender(upload);
    /* A restarted agent is asked for what its last run offered, and may not have found it yet. */
    if (sender && sender->serial == upload->offers.items[0].connection_serial) {
        struct map *failed = &sender->failed_binaries;
        if (failed->count >= MAX_FAILED_BINARIES)
            map_clear(failed);
        map_put(failed, binary_id_key(&upload->id),
                (uint64_t)clock_monotonic_ms() + RETRY_FAILED_MS);
    }
    error_wrap(&upload->failure, "upload from %s", upload->offers.items[0].host);
    log_warning("%s (%s): %s", upload->name, BINARY_ID_HEX(&upload->id), upload->failure.text);
    drop_offer(upload, 0);
    cancel_request(upload);
    request_from_any_agent(uploads, upload, true);
}

void uploads_offer(struct uploads *uploads, const struct binary_ref *binary,
                   uint64_t connection_serial, const char *host)
{
    struct upload *upload = map_get_pointer(&uploads->by_id, binary_id_key(&binary->id));
    if (!upload) {
        upload = NEW(struct upload);
        upload->id = upload->file.id = binary->id;
        upload->file.has_run = true;
        upload->file.kind = binary->kind;
        upload->name = string_copy(binary->name);
        upload->since_ms = clock_monotonic_ms();
        upload->uploads = uploads;
        error_set(&upload->failure, ERROR_INPUT, "%s could not supply it", host);
        TAILQ_INSERT_TAIL(&uploads->in_progress, upload, link);
        map_put_pointer(&uploads->by_id, binary_id_key(&upload->id), upload);
    }
    bool is_known = false;
    ARRAY_EACH (offer, upload->offers)
        is_known |= offer->connection_serial == connection_serial && strcmp(offer->host, host) == 0;
    /* An agent that has left gives its place to one that is here. */
    for (size_t i = 1; !is_known && upload->offers.count == MAX_OFFERS && i < MAX_OFFERS; i++)
        if (!connections_find(uploads->connections, upload->offers.items[i].connection_serial))
            drop_offer(upload, i);
    if (!is_known && upload->offers.count < MAX_OFFERS)
        ARRAY_PUSH(upload->offers, (struct offer){connection_serial, string_copy(host)});
    if (!upload->requested_serial)
        request_from_any_agent(uploads, upload, true);
}

static void send_received(struct connection *connection, const struct binary_id *id,
                          const char *error)
{
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, error ? 3 : 2);
    pack_id(&payload, id);
    if (error)
        pack_string_field(&payload, "error", error);
    connection_send(connection, WIRE_RECEIVED, &payload);
}

static void on_file_checked(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct upload *upload = context;
    struct uploads *uploads = upload->uploads;
    upload->is_at_intake = false;
    uploads->at_intake_count--;
    struct connection *sender = find_sender(upload);
    if (sender)
        send_received(sender, &upload->id, upload->is_accepted ? NULL : upload->failure.text);
    if (upload->is_accepted) {
        log_info("received %s (%s) from %s", upload->name, BINARY_ID_HEX(&upload->id),
                 upload->offers.items[0].host);
        if (!catalog_awaits_agent(uploads->settings->catalog, &upload->id)) {
            finish_upload(uploads, upload);
            return;
        }
        error_set(&upload->failure, ERROR_INPUT, "the file holds no code");
    }
    try_next_agent(uploads, upload);
}

/* Runs on the thread that checked the file, and passes the result to the event loop. */
static void on_intake_done(struct incoming_file *file, const struct error *err)
{
    struct upload *upload = CONTAINER_OF(file, struct upload, file);
    upload->is_accepted = !err;
    if (err)
        upload->failure = *err;
    event_base_once(upload->uploads->settings->base, -1, EV_TIMEOUT, on_file_checked, upload, NULL);
}

/* Records that the file does not fit, and deletes what has arrived of it. */
static void refuse(struct uploads *uploads, struct upload *upload)
{
    upload->is_refused = true;
    intake_abandon(&upload->file);
    catalog_refuse_upload(uploads->settings->catalog, &upload->id, upload->received_bytes);
}

static bool write_chunk(struct uploads *uploads, struct upload *upload)
{
    upload->received_bytes += uploads->chunk.size;
    if (upload->received_bytes > WIRE_MAX_UPLOAD_BYTES)
        return error_set(&upload->failure, ERROR_INPUT, "it is larger than %" PRIu64 " bytes",
                         WIRE_MAX_UPLOAD_BYTES);
    if (upload->is_refused)
        return true;
    if (!upload->file.path &&
        !intake_begin(uploads->settings->intake, &upload->file, &upload->failure))
        return false;
    if (!intake_reserve(&upload->file, upload->received_bytes, &upload->failure)) {
        log_warning("refused %s (%s): %s", upload->name, BINARY_ID_HEX(&upload->id),
                    upload->failure.text);
        refuse(uploads, upload);
        return true;
    }
    return file_write_all(upload->file.fd, uploads->chunk.data, uploads->chunk.size) ||
           error_errno(&upload->failure, "writing %s", upload->file.path);
}

static bool receive_chunk(struct uploads *uploads, struct upload *upload, struct document *message,
                          struct error *err)
{
    struct connection *sender = find_sender(upload);
    if (sender->receiving && sender->receiving != upload)
        return error_set(err, ERROR_INPUT, "it uploads two files at once");
    if (DOCUMENT_GET(uint, message, "offset") != upload->received_bytes)
        return error_set(err, ERROR_INPUT, "a chunk of %s is out of order", upload->name);
    if (!wire_decompress(uploads->zstd, DOCUMENT_GET(bytes, message, "data"), WIRE_MAX_CHUNK_BYTES,
                         &uploads->chunk, err))
        return error_wrap(err, "malformed chunk of %s", upload->name);
    /* A chunk earns time by its size, so that a trickle of tiny ones cannot keep the file from
     * being asked of another agent. */
    int64_t earned_ms = (int64_t)(uploads->chunk.size * 1000 / TRICKLE_BYTES_PER_S);
    int64_t progress_ms = MAX(upload->since_ms, sender->upload_progress_ms) + earned_ms;
    sender->upload_progress_ms = MIN(progress_ms, clock_monotonic_ms());
    bool is_last = DOCUMENT_GET(bool, message, "last");
    sender->receiving = is_last ? NULL : upload;

    if (!write_chunk(uploads, upload)) {
        if (is_last)
            send_received(sender, &upload->id, upload->failure.text);
        try_next_agent(uploads, upload);
    } else if (is_last && upload->is_refused) {
        refuse(uploads, upload);
        send_received(sender, &upload->id, upload->failure.text);
        delete_upload(uploads, upload);
    } else if (is_last) {
        intake_set_origin(&upload->file, FILE_SOURCE_AGENT, upload->offers.items[0].host);
        upload->file.done = on_intake_done;
        upload->is_at_intake = true;
        uploads->at_intake_count++;
        intake_submit(uploads->settings->intake, &upload->file);
    }
    return true;
}

bool uploads_handle_message(struct uploads *uploads, struct connection *connection,
                            struct wire_frame *frame, struct error *err)
{
    struct document *message = &frame->message;
    struct binary_id id = DOCUMENT_GET(id, message, "id");
    id.fingerprint = DOCUMENT_GET(uint, message, "fingerprint");
    if (id.size == 0)
        return error_set(err, ERROR_INPUT, "malformed frame of type %u: it has no id", frame->type);
    struct upload *upload = map_get_pointer(&uploads->by_id, binary_id_key(&id));
    if (upload && upload->requested_serial == connection->serial && !upload->is_at_intake) {
        if (frame->type == WIRE_CHUNK)
            return receive_chunk(uploads, upload, message, err);
        error_set(&upload->failure, ERROR_INPUT, "%s", DOCUMENT_GET(string, message, "reason"));
        try_next_agent(uploads, upload);
    } else if (frame->type == WIRE_CHUNK && DOCUMENT_GET(bool, message, "last")) {
        /* The upload was cancelled, but the agent still expects a response to its last chunk. */
        send_received(connection, &id, "it is not wanted");
    }
    return true;
}

void uploads_handle_close(struct uploads *uploads, struct connection *connection)
{
    for (struct upload *upload = TAILQ_FIRST(&uploads->in_progress), *next; upload; upload = next) {
        next = TAILQ_NEXT(upload, link);
        if (upload->requested_serial == connection->serial && !upload->is_at_intake) {
            cancel_request(upload);
            request_from_any_agent(uploads, upload, true);
        }
    }
    map_deinit(&connection->failed_binaries);
}

void uploads_advance(struct uploads *uploads, bool wait_for_reconnect)
{
    int64_t wait_ms = uploads->settings->binary_wait_ms;
    for (struct upload *upload = TAILQ_FIRST(&uploads->in_progress), *next; upload; upload = next) {
        next = TAILQ_NEXT(upload, link);
        /* An agent sends one file at a time, so a chunk of any file counts as progress. */
        const struct connection *sender = find_sender(upload);
        int64_t progress_ms = MAX(upload->since_ms, sender ? sender->upload_progress_ms : 0);
        if (!upload->requested_serial) {
            request_from_any_agent(uploads, upload, wait_for_reconnect);
        } else if (!upload->is_at_intake && clock_monotonic_ms() - progress_ms >= wait_ms) {
            error_set(&upload->failure, ERROR_TIMEOUT, "nothing came for %g s%s",
                      (double)wait_ms / 1000, upload->received_bytes ? ", or only a trickle" : "");
            try_next_agent(uploads, upload);
        }
    }
}

void uploads_init(struct uploads *uploads, const struct ingest_settings *settings,
                  struct connections *all)
{
    *uploads = (struct uploads){.settings = settings, .connections = all};
    TAILQ_INIT(&uploads->in_progress);
    uploads->zstd = ZSTD_createDCtx();
}

void uploads_deinit(struct uploads *uploads)
{
    while (uploads->by_id.count > 0)
        delete_upload(uploads, TAILQ_FIRST(&uploads->in_progress));
    map_deinit(&uploads->by_id);
    ZSTD_freeDCtx(uploads->zstd);
    buffer_deinit(&uploads->chunk);
}
