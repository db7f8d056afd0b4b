#include "collector/cli/http_client.h"

#include <inttypes.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include "collector/binaries/identity.h"
#include "collector/http/file_uploads.h"
#include "collector/http/queries.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    BUSY_RETRIES = 240,
    BUSY_PAUSE_MS = 250,
    CONNECT_TIMEOUT_S = 15,
    REQUEST_TIMEOUT_S = 600, /* The server checks a whole upload before its last response. */
    UPLOAD_PAUSE_MS = 100,
    /* How long an upload may make no progress, as when the collector is busy. */
    STALL_TIMEOUT_MS = 10 * 60 * 1000,
};

const struct option_spec http_client_options[] = {
    {"server", "URL", "use the collector at this --http address instead"},
    {"token-file", "FILE", "holds the token for it"},
    {"tls-ca", "FILE", "the CA of its certificate (default: the system's)"},
    {0},
};

bool http_client_check_options(const struct options *options, struct error *err)
{
    if (options_text(options, "server", NULL)) {
        ARRAY_EACH (value, options->values)
            if (strcmp(value->spec->name, "data") == 0 ||
                text_starts_with(value->spec->name, "clickhouse"))
                return error_set(err, ERROR_USAGE, "give either --%s or --server, not both",
                                 value->spec->name);
        return true;
    }
    for (const struct option_spec *spec = http_client_options; spec->name; spec++)
        if (options_text(options, spec->name, NULL))
            return error_set(err, ERROR_USAGE, "--%s only goes with --server", spec->name);
    return true;
}

static size_t collect_body(char *bytes, size_t size, size_t count, void *context)
{
    struct buffer *body = context;
    buffer_append(body, bytes, size * count);
    return body->size <= QUERY_MAX_RESULT_MIB * MIB ? size * count : 0;
}

static size_t collect_header(char *line, size_t size, size_t count, void *context)
{
    static const char name[] = QUERY_SUMMARY_HEADER ":";
    json_t **summary = context;
    size_t length = size * count, name_length = sizeof name - 1;
    if (length > name_length && strncasecmp(line, name, name_length) == 0) {
        json_decref(*summary);
        *summary = json_loadb(line + name_length, length - name_length, 0, NULL);
    }
    return length;
}

static void set_up(struct http_client *client, const char *base_url, const char *ca_path)
{
    client->curl = curl_easy_init();
    curl_defaults_apply(client->curl, ca_path, NULL);
    client->base_url = string_copy(base_url);
    for (size_t end = strlen(base_url); end > 0 && base_url[end - 1] == '/'; end--)
        client->base_url[end - 1] = '\0';
    client->headers = curl_slist_append(NULL, "Content-Type: application/octet-stream");
    client->headers = curl_slist_append(client->headers, "Expect:");
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, (long)REQUEST_TIMEOUT_S);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, collect_body);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, &client->body);
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, collect_header);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, &client->summary);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, client->error_text);
}

bool http_client_init(struct http_client *client, const struct options *options, struct error *err)
{
    const char *url = options_text(options, "server", "");
    const char *token_path = options_text(options, "token-file", NULL);
    const char *ca_path = options_text(options, "tls-ca", NULL);
    const char *host = text_after(url, "http://") ?: text_after(url, "https://");
    if (!host)
        return error_set(err, ERROR_USAGE,
                         "--server: '%s' is not a URL such as http://127.0.0.1:7421", url);
    /* Error messages show this name, so it omits the URL's user and password. */
    const char *at = memrchr(host, '@', strcspn(host, "/"));
    client->name = string_format("%.*s%s", (int)(host - url), url, at ? at + 1 : host);
    set_up(client, url, ca_path);
    if (token_path) {
        AUTO_FREE char *token = token_file_read(token_path, err);
        if (!token)
            return error_wrap(err, "--token-file");
        curl_easy_setopt(client->curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(client->curl, CURLOPT_XOAUTH2_BEARER, token);
    }
    if (ca_path && !text_starts_with(client->base_url, "https://"))
        return error_set(err, ERROR_USAGE, "--tls-ca needs a --server that starts with https://");
    return !ca_path || access(ca_path, R_OK) == 0 ||
           error_errno(err, "--tls-ca: reading %s", ca_path);
}

bool http_client_init_local(struct http_client *client, const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/http.sock", data_dir);
    client->name = string_format("the collector of %s", data_dir);
    set_up(client, "http://localhost", NULL);
    if (!net_resolve(&(struct net_endpoint){.path = path}, &client->socket, err))
        return false;
    const struct sockaddr_un *address = (const void *)&client->socket.list.items[0].storage;
    curl_easy_setopt(client->curl, CURLOPT_UNIX_SOCKET_PATH, address->sun_path);
    curl_easy_setopt(client->curl, CURLOPT_PROXY, "");
    return true;
}

void http_client_deinit(struct http_client *client)
{
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    net_addresses_deinit(&client->socket);
    free(client->base_url);
    free(client->name);
    buffer_deinit(&client->body);
    json_decref(client->summary);
    json_decref(client->json);
}

const char *http_client_text(const struct http_client *client, const char *key)
{
    return json_string_value(json_object_get(client->json, key)) ?: "";
}

static const char *advice_for(CURLcode code)
{
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return "check --tls-ca, and that the certificate names that host";
    if (code == CURLE_SSL_CONNECT_ERROR)
        return "a collector without --tls-cert takes http://";
    return "check that the collector runs and has that --http address";
}

/* Sends one request, whose body may be NULL. Any response is a success, whatever its status. */
static bool request(struct http_client *client, const char *method, const char *target,
                    const struct buffer *body, struct error *err)
{
    CURL *curl = client->curl;
    AUTO_FREE char *url = string_format("%s%s", client->base_url, target);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, method);
    if (body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, (long)body->size);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->size ? (const char *)body->data : "");
    } else {
        curl_easy_setopt(curl, CURLOPT_HTTPGET, 1L);
    }
    client->body.size = 0;
    json_decref(TAKE(client->summary));
    CURLcode code = curl_easy_perform(curl);
    if (code != CURLE_OK)
        return error_set(err, ERROR_SYSTEM, "%s: %s; %s", client->name,
                         *client->error_text ? client->error_text : curl_easy_strerror(code),
                         advice_for(code));
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &client->status);
    const char *text = buffer_string(&client->body);
    json_decref(client->json);
    client->json = *text == '{' ? json_loads(text, 0, NULL) : NULL;
    return true;
}

/* Sets the error for an unexpected response, and returns false. */
static bool fail(const struct http_client *client, struct error *err)
{
    const char *message = http_client_text(client, "error");
    if (client->status == HTTP_STATUS_UNPROCESSABLE)
        return error_set(err, ERROR_INPUT, "%s", message);
    return error_set(err, ERROR_SYSTEM, "%s answered with HTTP %ld: %s", client->name,
                     client->status,
                     *message ? message : "is that the --http address of a farstack collector?");
}

bool http_client_query(struct http_client *client, const char *target, const struct buffer *body,
                       struct error *err)
{
    for (int tries = 0; request(client, body ? "POST" : "GET", target, body, err); tries++) {
        if (client->status == HTTP_BADREQUEST && *http_client_text(client, "error"))
            return error_set(err, ERROR_USAGE, "%s", http_client_text(client, "error"));
        if (client->status != HTTP_SERVUNAVAIL || !client->json || tries == BUSY_RETRIES)
            return (client->status == HTTP_OK && client->summary) || fail(client, err);
        poll(NULL, 0, BUSY_PAUSE_MS);
    }
    return false;
}

bool http_client_call(struct http_client *client, const char *method, const char *target,
                      struct error *err)
{
    /* A POST must state its length, even if that is zero. */
    if (!request(client, method, target, strcmp(method, "POST") == 0 ? &(struct buffer){0} : NULL,
                 err))
        return false;
    if (client->status == HTTP_BADREQUEST && *http_client_text(client, "error"))
        return error_set(err, ERROR_USAGE, "%s", http_client_text(client, "error"));
    return (client->status == HTTP_OK && client->json) || fail(client, err);
}

bool http_client_pending(struct http_client *client, struct pending_work *work, struct error *err)
{
    return http_client_query(client, QUERIES_PATH "pending", NULL, err) &&
           (pending_from_json(client->json, work) || fail(client, err));
}

/* A file that is being uploaded in pieces. collector/http/file_uploads.c is the other side. */
struct transfer {
    const char *path, *target;
    int fd;
    uint64_t size;
};

static bool send_piece(struct http_client *client, const struct transfer *transfer, uint64_t offset,
                       struct error *err)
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
    return request(client, "PUT", target, &piece, err);
}

/* Sends pieces until the collector has the whole file. Each response gives the offset to continue
 * from, so an interrupted upload resumes, and two clients that send one file share the work. */
static bool send_pieces(struct http_client *client, const struct transfer *transfer,
                        struct error *err)
{
    uint64_t furthest = 0;
    int64_t deadline_ms = clock_monotonic_ms() + STALL_TIMEOUT_MS;
    bool ok = request(client, "GET", transfer->target, NULL, err);
    while (ok) {
        bool is_busy = client->status == HTTP_SERVUNAVAIL && *http_client_text(client, "error");
        if (!is_busy && !*http_client_text(client, "state"))
            return fail(client, err);
        if (*http_client_text(client, "id"))
            return true;
        uint64_t offset = (uint64_t)json_integer_value(json_object_get(client->json, "offset"));
        if (offset > furthest)
            deadline_ms = clock_monotonic_ms() + STALL_TIMEOUT_MS;
        furthest = MAX(furthest, offset);
        if (clock_monotonic_ms() >= deadline_ms)
            return error_set(err, ERROR_TIMEOUT, "%s stays busy; try again later", client->name);
        bool may_send = offset < transfer->size &&
                        (client->status == HTTP_OK || client->status == HTTP_STATUS_ACCEPTED);
        if (!may_send)
            poll(NULL, 0, UPLOAD_PAUSE_MS);
        ok = may_send ? send_piece(client, transfer, offset, err)
                      : request(client, "GET", transfer->target, NULL, err);
    }
    return false;
}

bool http_client_upload(struct http_client *client, const char *path, struct error *err)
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
    bool ok = send_pieces(client, &(struct transfer){path, target, fd, sums.size}, err);
    log_progress_end();
    return ok;
}
