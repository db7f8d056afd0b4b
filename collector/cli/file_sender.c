#include "collector/cli/file_sender.h"

#include <inttypes.h>
#include <poll.h>

#include "collector/binaries/identity.h"
#include "collector/http/file_uploads.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    PAUSE_MS = 100,
    /* How long to wait without progress, while the collector is busy or another client sends the
     * same file. */
    STALL_TIMEOUT_MS = 10 * 60 * 1000,
};

/* Sends a PUT with the piece, or a GET if it is NULL. A 503 counts as success, because the caller
 * retries it. */
static bool request(struct http_client *client, const char *target, const struct buffer *piece,
                    struct http_response *response, struct error *err)
{
    if (!http_client_request(client, piece ? "PUT" : "GET", target, piece, response, err))
        return false;
    return *http_response_text(response, "state") ||
           (*http_response_text(response, "error") && response->status == HTTP_SERVUNAVAIL) ||
           http_client_fail(client, response, err);
}

struct transfer {
    const char *path, *target;
    int fd;
    uint64_t size;
};

static bool send_piece(struct http_client *client, const struct transfer *transfer, uint64_t offset,
                       struct http_response *response, struct error *err)
{
    size_t length = MIN(transfer->size - offset, FILE_UPLOADS_PIECE_BYTES);
    SCOPED_BUFFER piece = {0};
    if (!file_read_at(transfer->fd, buffer_reserve(&piece, length), length, offset))
        return error_set(err, ERROR_INPUT, "it changed while it was being read");
    piece.size = length;
    log_progress("sending %s, %" PRIu64 "%%", text_basename(transfer->path),
                 100 * offset / transfer->size);
    AUTO_FREE char *name = evhttp_uriencode(text_basename(transfer->path), -1, false);
    AUTO_FREE char *target = string_format("%s?size=%" PRIu64 "&offset=%" PRIu64 "&name=%s",
                                           transfer->target, transfer->size, offset, name ?: "");
    return request(client, target, &piece, response, err);
}

/* Sends pieces until the collector has the whole file. Each response gives the offset to continue
 * from, so an interrupted upload resumes, and two clients that send the same file share the
 * work. */
static bool send_pieces(struct http_client *client, const struct transfer *transfer,
                        struct http_response *response, struct error *err)
{
    uint64_t furthest = 0;
    int64_t deadline_ms = clock_monotonic_ms() + STALL_TIMEOUT_MS;
    bool ok = request(client, transfer->target, NULL, response, err);
    while (ok && !*http_response_text(response, "id")) {
        uint64_t offset = (uint64_t)json_integer_value(json_object_get(response->json, "offset"));
        if (offset > furthest)
            deadline_ms = clock_monotonic_ms() + STALL_TIMEOUT_MS;
        furthest = MAX(furthest, offset);
        if (clock_monotonic_ms() >= deadline_ms)
            return error_set(err, ERROR_TIMEOUT, "%s stays busy; try again later",
                             http_client_name(client));
        bool may_send = offset < transfer->size &&
                        (response->status == HTTP_OK || response->status == HTTP_STATUS_ACCEPTED);
        if (!may_send)
            poll(NULL, 0, PAUSE_MS);
        ok = may_send ? send_piece(client, transfer, offset, response, err)
                      : request(client, transfer->target, NULL, response, err);
    }
    return ok;
}

bool file_sender_send(struct http_client *client, const char *path, struct sent_file *result,
                      struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    struct checksums sums = {0};
    bool is_read = fd >= 0 ? checksums_of_file(fd, &sums, err) : error_errno(err, "opening it");
    if (!is_read) {
        err->kind = ERROR_INPUT;
        return false;
    }
    if (sums.size == 0 || sums.size > WIRE_MAX_UPLOAD_BYTES)
        return error_set(err, ERROR_INPUT, "a file must have from 1 to %" PRIu64 " bytes",
                         WIRE_MAX_UPLOAD_BYTES);
    AUTO_FREE char *target = string_format(FILE_UPLOADS_PATH "%s", sums.sha256);
    SCOPED(http_response) response = {0};
    struct transfer transfer = {.path = path, .target = target, .fd = fd, .size = sums.size};
    bool ok = send_pieces(client, &transfer, &response, err);
    log_progress_end();
    snprintf(result->state, sizeof result->state, "%s", http_response_text(&response, "state"));
    snprintf(result->id, sizeof result->id, "%s", http_response_text(&response, "id"));
    return ok;
}
