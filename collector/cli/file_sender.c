#include "collector/cli/file_sender.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/un.h>

#include "collector/debuginfo/checksums.h"
#include "collector/http/file_uploads.h"
#include "shared/clock.h"
#include "shared/files.h"
#include "shared/log.h"
#include "shared/net.h"
#include "shared/text.h"

enum {
    CONNECT_TIMEOUT_S = 15,
    REQUEST_TIMEOUT_S = 600, /* The last piece is answered when the whole file is checked. */
    MAX_ANSWER_BYTES = 65536,
    PAUSE_MS = 100,
    PATIENCE_MS = 10 * 60 * 1000, /* With a collector that is busy, or has another such upload. */
};

struct file_sender {
    CURL *curl;
    struct curl_slist *headers;
    char *base_url, *name; /* The name is for messages. */
    struct net_addresses socket;
    struct buffer piece, answer;
};

struct answer {
    long status;
    json_t *body;
};

static void answer_deinit(struct answer *answer)
{
    json_decref(answer->body);
}

static const char *answer_text(const struct answer *answer, const char *key)
{
    return json_string_value(json_object_get(answer->body, key)) ?: "";
}

static size_t collect(char *bytes, size_t size, size_t count, void *context)
{
    struct buffer *answer = context;
    buffer_append(answer, bytes, size * count);
    return answer->size <= MAX_ANSWER_BYTES ? size * count : 0;
}

static struct file_sender *create(const char *base_url, char *name)
{
    struct file_sender *sender = NEW(struct file_sender);
    sender->curl = curl_easy_init();
    sender->base_url = string_copy(base_url);
    for (size_t end = strlen(base_url); end > 0 && base_url[end - 1] == '/'; end--)
        sender->base_url[end - 1] = '\0';
    sender->name = name;
    sender->headers = curl_slist_append(NULL, "Content-Type: application/octet-stream");
    sender->headers = curl_slist_append(sender->headers, "Expect:");
    curl_easy_setopt(sender->curl, CURLOPT_HTTPHEADER, sender->headers);
    curl_easy_setopt(sender->curl, CURLOPT_USERAGENT, "farstack/" FARSTACK_VERSION);
    curl_easy_setopt(sender->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(sender->curl, CURLOPT_TIMEOUT, (long)REQUEST_TIMEOUT_S);
    curl_easy_setopt(sender->curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(sender->curl, CURLOPT_WRITEDATA, &sender->answer);
    return sender;
}

struct file_sender *file_sender_for_url(const char *url, struct error *err)
{
    if (text_starts_with(url, "http://") || text_starts_with(url, "https://"))
        return create(url, string_copy(url));
    error_set(err, ERROR_USAGE, "--server: '%s' is not a URL such as http://127.0.0.1:7421", url);
    return NULL;
}

struct file_sender *file_sender_for_data_dir(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/http.sock", data_dir);
    OWNED(file_sender)
    sender = create("http://localhost", string_format("the collector of %s", data_dir));
    if (!net_resolve(&(struct net_endpoint){.path = path}, &sender->socket, err))
        return NULL;
    const struct sockaddr_un *address = (const void *)&sender->socket.list.items[0].storage;
    curl_easy_setopt(sender->curl, CURLOPT_UNIX_SOCKET_PATH, address->sun_path);
    curl_easy_setopt(sender->curl, CURLOPT_PROXY, "");
    return TAKE(sender);
}

void file_sender_destroy(struct file_sender *sender)
{
    if (!sender)
        return;
    curl_easy_cleanup(sender->curl);
    curl_slist_free_all(sender->headers);
    net_addresses_deinit(&sender->socket);
    buffer_deinit(&sender->piece);
    buffer_deinit(&sender->answer);
    free(sender->base_url);
    free(sender->name);
    free(sender);
}

/* A PUT of the piece if there is one, and otherwise a GET. */
static bool request(struct file_sender *sender, const char *url, const struct buffer *piece,
                    struct answer *answer, struct error *err)
{
    CURL *curl = sender->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, piece ? "PUT" : NULL);
    if (piece) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, (long)piece->size);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, piece->data);
    } else {
        curl_easy_setopt(curl, CURLOPT_HTTPGET, 1L);
    }
    sender->answer.size = 0;
    CURLcode code = curl_easy_perform(curl);
    if (code != CURLE_OK)
        return error_set(err, ERROR_SYSTEM,
                         "%s: %s; check that the collector runs and has that "
                         "--http address",
                         sender->name, curl_easy_strerror(code));
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &answer->status);
    json_decref(answer->body);
    answer->body = json_loads(buffer_string(&sender->answer), 0, NULL);

    const char *complaint = answer_text(answer, "error");
    if (*answer_text(answer, "state") || (*complaint && answer->status == HTTP_SERVUNAVAIL))
        return true;
    if (answer->status == HTTP_STATUS_UNPROCESSABLE)
        return error_set(err, ERROR_INPUT, "%s", complaint);
    return error_set(
        err, ERROR_SYSTEM, "%s answered with HTTP %ld: %s", sender->name, answer->status,
        *complaint ? complaint : "is that the --http address of a farstack collector?");
}

struct transfer {
    const char *path, *url;
    int fd;
    uint64_t size;
};

static bool send_piece(struct file_sender *sender, const struct transfer *transfer, uint64_t offset,
                       struct answer *answer, struct error *err)
{
    size_t length = MIN(transfer->size - offset, FILE_UPLOADS_PIECE_BYTES);
    sender->piece.size = 0;
    if (!file_read_at(transfer->fd, buffer_reserve(&sender->piece, length), length, offset))
        return error_set(err, ERROR_INPUT, "it changed while it was being read");
    sender->piece.size = length;
    log_progress("sending %s, %" PRIu64 "%%", text_basename(transfer->path),
                 100 * offset / transfer->size);
    char *name = curl_easy_escape(sender->curl, text_basename(transfer->path), 0);
    AUTO_FREE char *url = string_format("%s?size=%" PRIu64 "&offset=%" PRIu64 "&name=%s",
                                        transfer->url, transfer->size, offset, name ?: "");
    curl_free(name);
    return request(sender, url, &sender->piece, answer, err);
}

/* Each answer says where to go on, so an upload resumes, and two of one file share the work. */
static bool send_pieces(struct file_sender *sender, const struct transfer *transfer,
                        struct answer *answer, struct error *err)
{
    uint64_t furthest = 0;
    int64_t deadline_ms = clock_monotonic_ms() + PATIENCE_MS;
    bool ok = request(sender, transfer->url, NULL, answer, err);
    while (ok && !*answer_text(answer, "id")) {
        uint64_t offset = (uint64_t)json_integer_value(json_object_get(answer->body, "offset"));
        if (offset > furthest)
            deadline_ms = clock_monotonic_ms() + PATIENCE_MS;
        furthest = MAX(furthest, offset);
        if (clock_monotonic_ms() >= deadline_ms)
            return error_set(err, ERROR_TIMEOUT, "%s stays busy; try again later", sender->name);
        bool may_send = offset < transfer->size &&
                        (answer->status == HTTP_OK || answer->status == HTTP_STATUS_ACCEPTED);
        if (!may_send)
            poll(NULL, 0, PAUSE_MS);
        ok = may_send ? send_piece(sender, transfer, offset, answer, err)
                      : request(sender, transfer->url, NULL, answer, err);
    }
    return ok;
}

bool file_sender_send(struct file_sender *sender, const char *path, struct sent_file *result,
                      struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    struct checksums sums;
    if (fd < 0 || !checksums_of_file(fd, &sums, err))
        return error_set(err, ERROR_INPUT, "reading it: %s", strerror(errno));
    if (sums.size == 0 || sums.size > WIRE_MAX_UPLOAD_BYTES)
        return error_set(err, ERROR_INPUT, "a file must have from 1 to %" PRIu64 " bytes",
                         WIRE_MAX_UPLOAD_BYTES);
    AUTO_FREE char *url = string_format("%s" FILE_UPLOADS_PATH "%s", sender->base_url, sums.sha256);
    SCOPED(answer) answer = {0};
    bool ok = send_pieces(sender, &(struct transfer){path, url, fd, sums.size}, &answer, err);
    log_progress_end();
    snprintf(result->state, sizeof result->state, "%s", answer_text(&answer, "state"));
    snprintf(result->id, sizeof result->id, "%s", answer_text(&answer, "id"));
    return ok;
}
