#include "collector/http/file_uploads.h"

#include <errno.h>
#include <event2/buffer.h>
#include <inttypes.h>

#include "collector/binaries/intake.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

/* The limit on the sum of the declared sizes of all uploads in progress. */
#define MAX_PARTIAL_BYTES (2 * WIRE_MAX_UPLOAD_BYTES)

enum {
    MAX_UPLOADS = 64,
    EXPIRY_MS = 5 * 60 * 1000,
    EVICTABLE_AFTER_MS = 30000, /* An upload this idle is dropped if a new one needs the room. */
    ACTIVE_MS = 1000,
    SWEEP_S = 30,
};

struct upload {
    struct file_uploads *all;
    char sha256[SHA256_HEX_LENGTH + 1];
    uint64_t size, offset;
    int64_t touched_ms;
    struct incoming_file incoming;
    /* The last piece's request, unanswered while the file is checked. */
    struct evhttp_request *waiting;
    struct error failure;
};

struct file_uploads {
    const struct http_settings *settings;
    /* The thread that checks and stores complete files. Agents' uploads use another one, so that
     * they do not queue behind large files. */
    struct intake *intake;
    struct event *sweep;
    ARRAY(struct upload *) list;
    size_t at_intake_count;
    bool stopping;
};

static struct upload *find(const struct file_uploads *all, const char *sha256)
{
    ARRAY_EACH (upload, all->list)
        if (strcmp((*upload)->sha256, sha256) == 0)
            return *upload;
    return NULL;
}

static void drop_upload(struct file_uploads *all, struct upload *upload)
{
    ARRAY_EACH (slot, all->list)
        if (*slot == upload)
            *slot = all->list.items[--all->list.count];
    intake_abandon(&upload->incoming);
    free(upload);
}

static void expire(struct file_uploads *all, int64_t idle_ms)
{
    for (size_t i = all->list.count; i-- > 0;) {
        struct upload *upload = all->list.items[i];
        if (!upload->waiting && clock_monotonic_ms() - upload->touched_ms >= idle_ms)
            drop_upload(all, upload);
    }
}

static void on_sweep(int fd, short what, void *context)
{
    (void)fd, (void)what;
    expire(context, EXPIRY_MS);
}

static bool has_room(const struct file_uploads *all, uint64_t size)
{
    ARRAY_EACH (upload, all->list)
        size += (*upload)->size;
    return all->list.count < MAX_UPLOADS && size <= MAX_PARTIAL_BYTES;
}

static void reply_failure(struct evhttp_request *request, const struct error *err)
{
    static const int statuses[] = {
        [ERROR_USAGE] = HTTP_BADREQUEST, [ERROR_INPUT] = HTTP_STATUS_UNPROCESSABLE,
        [ERROR_SYSTEM] = HTTP_INTERNAL,  [ERROR_TIMEOUT] = HTTP_STATUS_UNPROCESSABLE,
        [ERROR_BUSY] = HTTP_SERVUNAVAIL,
    };
    exchange_reply_error(request, statuses[err->kind], "%s", err->text);
}

static void reply_progress(struct evhttp_request *request, int status, const struct upload *upload)
{
    json_int_t offset = upload ? (json_int_t)upload->offset : 0;
    exchange_reply_json(request, status, json_pack("{sssI}", "state", "wanted", "offset", offset));
}

static void reply_result(struct evhttp_request *request, const char *state,
                         const struct binary_id *id)
{
    exchange_reply_json(request, HTTP_OK,
                        json_pack("{ssss}", "state", state, "id", BINARY_ID_HEX(id)));
}

static void on_taken_in(int fd, short what, void *context)
{
    (void)fd, (void)what;
    static const char *const states[] = {
        [CATALOG_ADDED] = "added", [CATALOG_DUPLICATE] = "held", [CATALOG_OUTRANKED] = "surpassed"};
    struct upload *upload = context;
    const struct incoming_file *incoming = &upload->incoming;
    if (upload->failure.kind != ERROR_NONE) {
        log_warning("refused the file %s: %s", incoming->file.origin, upload->failure.text);
        reply_failure(upload->waiting, &upload->failure);
    } else {
        if (incoming->result == CATALOG_ADDED)
            log_info("stored the file %s (%s)", incoming->file.origin,
                     BINARY_ID_HEX(&incoming->id));
        reply_result(upload->waiting, states[incoming->result], &incoming->id);
    }
    upload->all->at_intake_count--;
    drop_upload(upload->all, upload);
}

/* Runs on the thread that checked the file, and passes the result to the event loop. */
static void on_intake_done(struct incoming_file *incoming, const struct error *err)
{
    struct upload *upload = CONTAINER_OF(incoming, struct upload, incoming);
    if (err)
        upload->failure = *err;
    event_base_once(upload->all->settings->base, -1, EV_TIMEOUT, on_taken_in, upload, NULL);
}

static bool check_sha256(const char *text, struct error *err)
{
    return (strlen(text) == SHA256_HEX_LENGTH && !text[strspn(text, "0123456789abcdef")]) ||
           error_set(err, ERROR_USAGE, "the path must end in the file's SHA-256, in lowercase hex");
}

static struct upload *begin(struct exchange *exchange, uint64_t size, struct error *err)
{
    struct file_uploads *all = exchange->uploads;
    if (!has_room(all, size))
        expire(all, EVICTABLE_AFTER_MS);
    if (!has_room(all, size)) {
        error_set(err, ERROR_BUSY, "too many uploads are in progress; try again later");
        return NULL;
    }
    AUTO_FREE struct upload *upload = NEW(struct upload);
    if (!intake_begin(all->intake, &upload->incoming, err))
        return NULL;
    if (!intake_reserve(&upload->incoming, size, err)) {
        expire(all, EVICTABLE_AFTER_MS);
        if (!intake_reserve(&upload->incoming, size, err)) {
            intake_abandon(&upload->incoming);
            return NULL;
        }
    }
    upload->all = all;
    upload->size = size;
    memcpy(upload->sha256, exchange->path_suffix, sizeof upload->sha256);
    upload->incoming.sha256 = upload->sha256;
    upload->incoming.done = on_intake_done;
    AUTO_FREE char *name = exchange_parameter(exchange->request, "name");
    intake_set_origin(&upload->incoming, FILE_SOURCE_OPERATOR, name ?: "over HTTP");
    return ARRAY_PUSH(all->list, TAKE(upload));
}

static bool append_piece(struct upload *upload, struct evhttp_request *request, struct error *err)
{
    struct evbuffer *piece = evhttp_request_get_input_buffer(request);
    upload->touched_ms = clock_monotonic_ms();
    upload->offset += evbuffer_get_length(piece);
    while (evbuffer_get_length(piece) > 0) {
        if (evbuffer_write(piece, upload->incoming.fd) < 0 && errno != EINTR) {
            error_errno(err, "writing %s", upload->incoming.path);
            drop_upload(upload->all, upload);
            return false;
        }
    }
    if (upload->offset < upload->size) {
        reply_progress(request, HTTP_STATUS_ACCEPTED, upload);
        return true;
    }
    upload->waiting = request;
    upload->all->at_intake_count++;
    intake_submit(upload->all->intake, &upload->incoming);
    return true;
}

/* Receives one piece of a file. If this returns false, the caller must send the error response. */
static bool receive(struct exchange *exchange, struct error *err)
{
    struct evhttp_request *request = exchange->request;
    uint64_t length = evbuffer_get_length(evhttp_request_get_input_buffer(request));
    uint64_t size = length, offset = 0;
    if (!check_sha256(exchange->path_suffix, err) ||
        !exchange_count(request, "size", WIRE_MAX_UPLOAD_BYTES, &size, err) ||
        !exchange_count(request, "offset", WIRE_MAX_UPLOAD_BYTES, &offset, err))
        return false;
    if (offset + length > size)
        return error_set(err, ERROR_USAGE, "the piece ends beyond the size, %" PRIu64, size);
    if (exchange->uploads->stopping)
        return error_set(err, ERROR_BUSY, "the collector is stopping");

    struct upload *upload = find(exchange->uploads, exchange->path_suffix);
    if (upload && upload->size != size && !upload->waiting)
        drop_upload(exchange->uploads, TAKE(upload));
    if (!upload && offset == 0) {
        upload = begin(exchange, size, err);
        if (!upload)
            return false;
    }
    if (upload && !upload->waiting && offset == upload->offset)
        return append_piece(upload, request, err);
    reply_progress(request, HTTP_STATUS_CONFLICT, upload);
    return true;
}

void file_uploads_receive(struct exchange *exchange)
{
    struct error err;
    if (!receive(exchange, &err))
        reply_failure(exchange->request, &err);
}

void file_uploads_describe(struct exchange *exchange)
{
    struct error err;
    struct binary_id id;
    const struct upload *upload = find(exchange->uploads, exchange->path_suffix);
    if (!check_sha256(exchange->path_suffix, &err))
        reply_failure(exchange->request, &err);
    else if (!upload && catalog_has_file(exchange->settings->catalog, exchange->path_suffix, &id))
        reply_result(exchange->request, "held", &id);
    else
        reply_progress(exchange->request, HTTP_OK, upload);
}

bool file_uploads_are_active(const struct file_uploads *all)
{
    ARRAY_EACH (upload, all->list)
        if (clock_monotonic_ms() - (*upload)->touched_ms < ACTIVE_MS)
            return true;
    return all->at_intake_count > 0;
}

struct file_uploads *file_uploads_create(const struct http_settings *settings)
{
    struct file_uploads *all = NEW(struct file_uploads);
    all->settings = settings;
    all->intake = intake_create(settings->catalog, settings->files_dir);
    all->sweep = event_new(settings->base, -1, EV_PERSIST, on_sweep, all);
    event_add(all->sweep, &(struct timeval){SWEEP_S, 0});
    return all;
}

void file_uploads_destroy(struct file_uploads *all)
{
    all->stopping = true;
    while (all->at_intake_count > 0)
        event_base_loop(all->settings->base, EVLOOP_ONCE);
    expire(all, 0);
    ARRAY_FREE(all->list);
    event_free(all->sweep);
    intake_destroy(all->intake);
    free(all);
}
