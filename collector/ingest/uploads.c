#include "collector/ingest/uploads.h"

#include <inttypes.h>
#include <uthash.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    MAX_OFFERS = 8,
    MAX_DECLINED = 4096,
    ASK_AGAIN_MS = 10 * 60 * 1000,
};

struct offer {
    uint64_t connection_serial;
    char *host;
};

struct want {
    struct binary_id id;
    char *name;
    ARRAY(struct offer) offers; /* While one is asked, it is the first. */
    uint64_t asked_serial;      /* 0 while nobody is asked. */
    int64_t since_ms;           /* When it was asked, or began to wait for an agent. */
    uint64_t received_bytes;
    bool at_intake;
    struct arrival arrival;
    struct error failure; /* Why the latest offer came to nothing. */
    bool accepted;
    struct uploads *uploads;
    UT_hash_handle hh;
};

/* What is known of one connection as a source of files. */
struct supplier {
    int64_t last_chunk_ms;
    struct want *receiving;
    struct map declined; /* id -> until when it is not asked again */
};

struct uploads {
    struct uploads_settings settings;
    struct want *wants;
    struct map suppliers; /* connection serial -> struct supplier */
    size_t at_intake_count;
    ZSTD_DCtx *zstd;
    struct buffer chunk;
};

static struct supplier *supplier_of(struct uploads *uploads, uint64_t serial)
{
    uint64_t *slot = map_slot(&uploads->suppliers, MAP_KEY(serial, 0));
    if (!*slot)
        *slot = (uintptr_t)NEW(struct supplier);
    return map_pointer(*slot);
}

static struct supplier *find_supplier(const struct uploads *uploads, uint64_t serial)
{
    return map_get_pointer(&uploads->suppliers, MAP_KEY(serial, 0));
}

static struct want *find_want(const struct uploads *uploads, const struct binary_id *id)
{
    struct want *want = NULL;
    HASH_FIND(hh, uploads->wants, id, sizeof *id, want);
    return want;
}

static void stop_asking(struct want *want)
{
    struct supplier *supplier = find_supplier(want->uploads, want->asked_serial);
    if (supplier && supplier->receiving == want)
        supplier->receiving = NULL;
    intake_abandon(&want->arrival);
    want->asked_serial = want->received_bytes = 0;
    want->since_ms = clock_monotonic_ms();
}

static void remove_want(struct uploads *uploads, struct want *want)
{
    stop_asking(want);
    HASH_DEL(uploads->wants, want); /* NOLINT(clang-analyzer-*): it misreads uthash's lists. */
    ARRAY_EACH (offer, want->offers)
        free(offer->host);
    ARRAY_FREE(want->offers);
    free(want->name);
    free(want);
}

static void settle(struct uploads *uploads, struct want *want)
{
    catalog_give_up_on_agents(uploads->settings.catalog, &want->id, want->failure.text);
    remove_want(uploads, want);
}

static void drop_offer(struct want *want, size_t index)
{
    free(want->offers.items[index].host);
    want->offers.items[index] = want->offers.items[--want->offers.count];
}

static void ask(struct want *want, size_t index, struct connection *connection)
{
    struct offer first = want->offers.items[0];
    want->offers.items[0] = want->offers.items[index];
    want->offers.items[index] = first;
    want->asked_serial = connection->serial;
    want->since_ms = clock_monotonic_ms();
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 1);
    pack_bytes_field(&payload, "id", want->id.bytes, want->id.size);
    connection_send(connection, WIRE_WANT, &payload);
}

static bool has_declined(const struct uploads *uploads, uint64_t serial, const struct want *want)
{
    const struct supplier *supplier = find_supplier(uploads, serial);
    return supplier &&
           (int64_t)map_get(&supplier->declined, binary_id_key(&want->id)) > clock_monotonic_ms();
}

/* Asks an agent if one is there, and settles the want, freeing it, if there is no hope left. */
static void pursue(struct uploads *uploads, struct want *want, bool await_absent)
{
    const struct connections *all = uploads->settings.connections;
    bool pending = catalog_awaits_agent(uploads->settings.catalog, &want->id);
    for (size_t i = want->offers.count; pending && i-- > 0;) {
        const struct offer *offer = &want->offers.items[i];
        struct connection *connection = connections_find(all, offer->connection_serial)
                                            ?: connections_find_host(all, offer->host);
        if (connection && !has_declined(uploads, connection->serial, want)) {
            ask(want, i, connection);
            return;
        }
        if (connection)
            drop_offer(want, i);
    }
    if (pending && want->offers.count > 0) {
        if (await_absent && clock_monotonic_ms() - want->since_ms < uploads->settings.patience_ms)
            return;
        error_set(&want->failure, ERROR_TIMEOUT, "%s went away before it had uploaded it",
                  want->offers.items[0].host);
    }
    settle(uploads, want);
}

/* The agent that was asked will not supply it, for the reason in want->failure. */
static void try_another(struct uploads *uploads, struct want *want)
{
    if (connections_find(uploads->settings.connections, want->asked_serial)) {
        struct map *declined = &supplier_of(uploads, want->asked_serial)->declined;
        if (declined->count >= MAX_DECLINED)
            map_clear(declined);
        map_put(declined, binary_id_key(&want->id), (uint64_t)clock_monotonic_ms() + ASK_AGAIN_MS);
    }
    error_wrap(&want->failure, "upload from %s", want->offers.items[0].host);
    log_warning("%s (%s): %s", want->name, BINARY_ID_HEX(&want->id), want->failure.text);
    drop_offer(want, 0);
    stop_asking(want);
    pursue(uploads, want, true);
}

void uploads_offer(struct uploads *uploads, const struct wanted_binary *binary,
                   uint64_t connection_serial, const char *host)
{
    struct want *want = find_want(uploads, &binary->id);
    if (!want) {
        want = NEW(struct want);
        want->id = want->arrival.id = binary->id;
        want->arrival.kind = binary->kind;
        want->name = string_copy(binary->name);
        want->since_ms = clock_monotonic_ms();
        want->uploads = uploads;
        error_set(&want->failure, ERROR_INPUT, "%s could not supply it", host);
        HASH_ADD(hh, uploads->wants, id, sizeof want->id, want);
    }
    bool known = false;
    ARRAY_EACH (offer, want->offers)
        known |= offer->connection_serial == connection_serial && strcmp(offer->host, host) == 0;
    if (!known && want->offers.count < MAX_OFFERS)
        ARRAY_PUSH(want->offers, (struct offer){connection_serial, string_copy(host)});
    if (!want->asked_serial)
        pursue(uploads, want, true);
}

static void send_received(struct connection *connection, const struct binary_id *id,
                          const char *error)
{
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, error ? 2 : 1);
    pack_bytes_field(&payload, "id", id->bytes, id->size);
    if (error)
        pack_string_field(&payload, "error", error);
    connection_send(connection, WIRE_RECEIVED, &payload);
}

static void on_taken_in(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct want *want = context;
    struct uploads *uploads = want->uploads;
    want->at_intake = false;
    uploads->at_intake_count--;
    struct connection *connection =
        connections_find(uploads->settings.connections, want->asked_serial);
    if (connection)
        send_received(connection, &want->id, want->accepted ? NULL : want->failure.text);
    if (want->accepted)
        log_info("received %s (%s) from %s", want->name, BINARY_ID_HEX(&want->id),
                 want->offers.items[0].host);
    if (want->accepted && !catalog_awaits_agent(uploads->settings.catalog, &want->id)) {
        settle(uploads, want);
        return;
    }
    if (want->accepted)
        error_set(&want->failure, ERROR_INPUT, "the file holds no code");
    try_another(uploads, want);
}

static void on_intake_done(struct arrival *arrival, const struct error *err)
{
    struct want *want = CONTAINER_OF(arrival, struct want, arrival);
    want->accepted = !err;
    if (err)
        want->failure = *err;
    event_base_once(want->uploads->settings.base, -1, EV_TIMEOUT, on_taken_in, want, NULL);
}

static bool write_chunk(struct uploads *uploads, struct want *want)
{
    struct arrival *arrival = &want->arrival;
    if (!arrival->path && !intake_begin(uploads->settings.intake, arrival, &want->failure))
        return false;
    want->received_bytes += uploads->chunk.size;
    if (want->received_bytes > WIRE_MAX_UPLOAD_BYTES)
        return error_set(&want->failure, ERROR_INPUT, "it is larger than %" PRIu64 " bytes",
                         WIRE_MAX_UPLOAD_BYTES);
    return file_write_all(arrival->fd, uploads->chunk.data, uploads->chunk.size) ||
           error_errno(&want->failure, "writing %s", arrival->path);
}

static bool receive_chunk(struct uploads *uploads, struct want *want, struct document *message,
                          struct error *err)
{
    struct supplier *supplier = supplier_of(uploads, want->asked_serial);
    if (supplier->receiving && supplier->receiving != want)
        return error_set(err, ERROR_INPUT, "it uploads two files at once");
    if (DOCUMENT_GET(uint, message, "offset") != want->received_bytes)
        return error_set(err, ERROR_INPUT, "a chunk of %s is out of order", want->name);
    if (!wire_decompress(uploads->zstd, DOCUMENT_GET(bytes, message, "data"), WIRE_MAX_CHUNK_BYTES,
                         &uploads->chunk, err))
        return error_wrap(err, "malformed chunk of %s", want->name);
    if (uploads->chunk.size > 0)
        supplier->last_chunk_ms = clock_monotonic_ms();
    bool last = DOCUMENT_GET(bool, message, "last");
    supplier->receiving = last ? NULL : want;

    if (!write_chunk(uploads, want)) {
        if (last)
            send_received(connections_find(uploads->settings.connections, want->asked_serial),
                          &want->id, want->failure.text);
        try_another(uploads, want);
    } else if (last) {
        struct arrival *arrival = &want->arrival;
        intake_set_origin(arrival, FILE_SOURCE_AGENT, want->offers.items[0].host);
        arrival->done = on_intake_done;
        want->at_intake = true;
        uploads->at_intake_count++;
        intake_submit(uploads->settings.intake, arrival);
    }
    return true;
}

bool uploads_handle_frame(struct uploads *uploads, struct connection *connection,
                          struct wire_frame *frame, struct error *err)
{
    struct document *message = &frame->message;
    struct binary_id id = DOCUMENT_GET(id, message, "id");
    if (id.size == 0)
        return error_set(err, ERROR_INPUT, "malformed frame of type %u: it has no id", frame->type);
    struct want *want = find_want(uploads, &id);
    if (want && want->asked_serial == connection->serial && !want->at_intake) {
        if (frame->type == WIRE_CHUNK)
            return receive_chunk(uploads, want, message, err);
        error_set(&want->failure, ERROR_INPUT, "%s", DOCUMENT_GET(string, message, "reason"));
        try_another(uploads, want);
    } else if (frame->type == WIRE_CHUNK && DOCUMENT_GET(bool, message, "last")) {
        /* The rest of an upload that was given up is dropped, and only its end is answered. */
        send_received(connection, &id, "it is not wanted");
    }
    return true;
}

void uploads_note_closed(struct uploads *uploads, const struct connection *connection)
{
    struct want *want, *next;
    HASH_ITER(hh, uploads->wants, want, next)
    {
        if (want->asked_serial == connection->serial && !want->at_intake) {
            stop_asking(want);
            pursue(uploads, want, true);
        }
    }
    AUTO_FREE struct supplier *supplier = find_supplier(uploads, connection->serial);
    if (supplier)
        map_deinit(&supplier->declined);
    map_remove(&uploads->suppliers, MAP_KEY(connection->serial, 0));
}

/* An agent sends one file at a time, so any chunk from it counts as progress. */
static bool is_stalled(const struct uploads *uploads, const struct want *want)
{
    const struct supplier *supplier = find_supplier(uploads, want->asked_serial);
    int64_t heard_ms = MAX(want->since_ms, supplier ? supplier->last_chunk_ms : 0);
    return !want->at_intake && clock_monotonic_ms() - heard_ms >= uploads->settings.patience_ms;
}

void uploads_review(struct uploads *uploads, bool await_absent)
{
    struct want *want, *next;
    HASH_ITER(hh, uploads->wants, want, next)
    {
        if (!want->asked_serial) {
            pursue(uploads, want, await_absent);
        } else if (is_stalled(uploads, want)) {
            error_set(&want->failure, ERROR_TIMEOUT, "nothing came for %g s",
                      (double)uploads->settings.patience_ms / 1000);
            try_another(uploads, want);
        }
    }
}

struct uploads *uploads_create(const struct uploads_settings *settings)
{
    struct uploads *uploads = NEW(struct uploads);
    uploads->settings = *settings;
    uploads->zstd = ZSTD_createDCtx();
    return uploads;
}

void uploads_destroy(struct uploads *uploads)
{
    if (!uploads)
        return;
    struct want *want, *next;
    HASH_ITER(hh, uploads->wants, want, next)
    {
        remove_want(uploads, want);
    }
    map_deinit(&uploads->suppliers); /* Each went with its connection. */
    ZSTD_freeDCtx(uploads->zstd);
    buffer_deinit(&uploads->chunk);
    free(uploads);
}

size_t uploads_wanted_count(const struct uploads *uploads)
{
    return HASH_COUNT(uploads->wants);
}

bool uploads_busy(const struct uploads *uploads)
{
    return uploads->at_intake_count > 0;
}
