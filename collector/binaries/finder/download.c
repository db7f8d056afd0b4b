/* The debuginfod protocol is a single GET, so libdebuginfod is not used. That library takes its
 * servers and limits from the environment, races all servers against each other, and reports nearly
 * every failure as "not found", while the finder needs a separate result from each server. */
#include "collector/binaries/finder/download.h"

#include <inttypes.h>
#include <strings.h>

#include "collector/net/curl.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/net/tokens.h"

enum {
    CANCEL_POLL_MS = 100,
    MAX_HEADERS_FILE_BYTES = MIB,
    MAX_KEPT_CONNECTIONS = 64,
    MAX_REDIRECTS = 30,
    PEER_CONNECT_TIMEOUT_MS = 3000,
    /* A slower transfer counts as stalled. The limit for servers is the same as libdebuginfod's. */
    PEER_MIN_BYTES_PER_S = 1024,
    SERVER_MIN_BYTES_PER_S = 100 * 1024,
};

struct downloader {
    CURL *curl;
    CURLM *multi;
    const atomic_bool *stop;

    /* The state of the current request. */
    const struct download *download;
    struct curl_slist headers, *secret_headers;
    uint64_t received_bytes;
    struct error write_failure;
    CURLcode code;
    long status;
    char curl_error[CURL_ERROR_SIZE];
};

struct downloader *downloader_create(const atomic_bool *stop)
{
    struct downloader *downloader = NEW(struct downloader);
    *downloader = (struct downloader){curl_easy_init(), curl_multi_init(), stop};
    curl_multi_setopt(downloader->multi, CURLMOPT_MAXCONNECTS, (long)MAX_KEPT_CONNECTIONS);
    return downloader;
}

void downloader_destroy(struct downloader *downloader)
{
    curl_easy_cleanup(downloader->curl);
    curl_multi_cleanup(downloader->multi);
    free(downloader);
}

uint64_t downloader_header(const struct downloader *downloader, const char *name, uint64_t fallback)
{
    struct curl_header *header;
    if (curl_easy_header(downloader->curl, name, 0, CURLH_HEADER, -1, &header) != CURLHE_OK)
        return fallback;
    return strtoull(header->value, NULL, 10);
}

/* The size limit is checked here too, because a response may be compressed or state no length. */
static size_t on_data(char *bytes, size_t one, size_t size, void *context)
{
    (void)one;
    struct downloader *downloader = context;
    const struct download *download = downloader->download;
    downloader->received_bytes += size;
    if (downloader->received_bytes > download->max_bytes)
        return 0;
    if (download->text) {
        buffer_append(download->text, bytes, size);
        return size;
    }
    curl_off_t length = -1;
    curl_easy_getinfo(downloader->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    uint64_t least_bytes = MAX(downloader->received_bytes, (uint64_t)MAX(length, 0));
    if (intake_reserve(download->file, least_bytes, &downloader->write_failure) &&
        !file_write_all(download->file->fd, bytes, size))
        error_errno(&downloader->write_failure, "saving the file");
    return downloader->write_failure.kind == ERROR_NONE ? size : 0;
}

/* Returns nonzero to cancel the request. */
static int on_progress(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    const struct downloader *downloader = context;
    const struct download *download = downloader->download;
    return *downloader->stop || (download->is_wanted && !download->is_wanted(download->context));
}

/* Resets the handle, and sets the options that servers and peers have in common. */
static CURL *prepare(struct downloader *downloader, const char *base_url, const char *ca_path)
{
    CURL *curl = downloader->curl;
    const struct download *download = downloader->download;
    curl_easy_reset(curl);
    curl_defaults_apply(curl, ca_path, NULL);

    AUTO_FREE char *url =
        string_format("%s%s", base_url, download->path + text_ends_with(base_url, "/"));
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    /* Without this, a request that is cancelled or times out would wait for a hung DNS lookup. */
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)((download->stall_ms + 999) / 1000));
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)download->total_ms);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, downloader->curl_error);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, downloader);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, downloader);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)download->max_bytes);
    /* FAILONERROR keeps error pages out of the file, but closes the connection. It is off for a
     * HEAD request, whose usual response is 404. */
    bool wants_body = download->text || download->file;
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, (long)wants_body);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!wants_body);
    return curl;
}

/* Runs the prepared request. Every failure of the connection itself is DOWNLOAD_UNREACHABLE. */
static enum download_outcome transfer(struct downloader *downloader, struct error *err)
{
    /* This loop replaces curl_easy_perform, which notices a cancellation only once a second. */
    int running = 0, queued;
    curl_multi_add_handle(downloader->multi, downloader->curl);
    while (curl_multi_perform(downloader->multi, &running) == CURLM_OK && running > 0)
        curl_multi_poll(downloader->multi, NULL, 0, CANCEL_POLL_MS, NULL);
    const CURLMsg *message = curl_multi_info_read(downloader->multi, &queued);
    CURLcode code = downloader->code = message ? message->data.result : CURLE_FAILED_INIT;
    curl_multi_remove_handle(downloader->multi, downloader->curl);

    curl_easy_getinfo(downloader->curl, CURLINFO_RESPONSE_CODE, &downloader->status);
    const struct download *download = downloader->download;
    if (code == CURLE_FILESIZE_EXCEEDED || downloader->received_bytes > download->max_bytes)
        error_set(&downloader->write_failure, ERROR_INPUT, "%s",
                  download->file ? "the file is larger than --debuginfod-max-size"
                                 : "its answer is too long");
    if (downloader->write_failure.kind != ERROR_NONE) {
        *err = downloader->write_failure;
        return DOWNLOAD_FAILED;
    }
    if (code != CURLE_OK && code != CURLE_HTTP_RETURNED_ERROR) {
        error_set(err, ERROR_SYSTEM, "%s",
                  *downloader->curl_error ? downloader->curl_error : curl_easy_strerror(code));
        return code == CURLE_ABORTED_BY_CALLBACK ? DOWNLOAD_CANCELLED : DOWNLOAD_UNREACHABLE;
    }
    if (code == CURLE_OK && downloader->status < 300)
        return DOWNLOAD_DONE;
    error_set(err, ERROR_INPUT, "it answered with HTTP %ld", downloader->status);
    return downloader->status == 404 ? DOWNLOAD_NOT_FOUND : DOWNLOAD_FAILED;
}

/* Like other debuginfod clients, this ignores a missing file and malformed lines. */
static struct curl_slist *read_headers_file(const char *path)
{
    SCOPED_BUFFER text = {0};
    if (!path || !file_read(path, MAX_HEADERS_FILE_BYTES, &text, &(struct error){0}))
        return NULL;
    struct curl_slist *headers = NULL;
    for (char *line, *rest = buffer_string(&text); (line = strtok_r(rest, "\r\n", &rest));)
        if (strstr(line, ": "))
            headers = curl_slist_append(headers, line);
    return headers;
}

/* Returns the URL's scheme, host and port in one string, which the caller frees. */
static char *origin_of(const char *url)
{
    static const CURLUPart parts[] = {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT};
    struct buffer origin = {0};
    CURLU *parsed = curl_url();
    curl_url_set(parsed, CURLUPART_URL, url, 0);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        char *part = NULL;
        curl_url_get(parsed, parts[i], &part, CURLU_DEFAULT_PORT);
        buffer_printf(&origin, "%s ", part ?: "");
        curl_free(part);
    }
    curl_url_cleanup(parsed);
    return buffer_take_string(&origin);
}

/* Sends the lines of DEBUGINFOD_HEADERS_FILE only to the configured server, and not to a host that
 * it redirects to. Any line may be a secret, but libcurl withholds only Authorization and Cookie.
 * This runs before each request, and can edit the header list because libcurl does not copy it. */
static int choose_headers(void *context, char *a, char *b, int c, int d) // NOLINT(*-non-const-*)
{
    (void)a, (void)b, (void)c, (void)d;
    struct downloader *downloader = context;
    const char *url = "";
    curl_easy_getinfo(downloader->curl, CURLINFO_EFFECTIVE_URL, &url);
    AUTO_FREE char *origin = origin_of(url);
    AUTO_FREE char *server = origin_of(downloader->download->address);
    downloader->headers.next = strcasecmp(origin, server) == 0 ? downloader->secret_headers : NULL;
    return CURL_PREREQFUNC_OK;
}

/* libcurl itself honours the proxy variables and a password in the URL. */
static enum download_outcome request_from_server(struct downloader *downloader, struct error *err)
{
    const struct download *download = downloader->download;
    CURL *curl = prepare(downloader, download->address, NULL);
    AUTO_FREE char *limit = string_format("X-DEBUGINFOD-MAXSIZE: %" PRIu64, download->max_bytes);
    downloader->headers = (struct curl_slist){.data = limit};
    downloader->secret_headers = read_headers_file(getenv("DEBUGINFOD_HEADERS_FILE"));
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, &downloader->headers);
    curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, choose_headers);
    curl_easy_setopt(curl, CURLOPT_PREREQDATA, downloader);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, ""); /* "" accepts every known compression. */
    curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    /* The operator may give a file:// URL, but a server must not redirect to a local file. */
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)download->stall_ms);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)SERVER_MIN_BYTES_PER_S);
    enum download_outcome outcome = transfer(downloader, err);
    curl_slist_free_all(downloader->secret_headers);

    if (outcome == DOWNLOAD_NOT_FOUND || downloader->code == CURLE_FILE_COULDNT_READ_FILE) {
        error_set(err, ERROR_INPUT, "not found");
        return DOWNLOAD_NOT_FOUND;
    }
    if (outcome != DOWNLOAD_UNREACHABLE)
        return outcome;
    switch (downloader->code) {
    case CURLE_OPERATION_TIMEDOUT:
        error_set(err, ERROR_TIMEOUT, "it timed out");
        return DOWNLOAD_UNREACHABLE;
    case CURLE_COULDNT_CONNECT:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_PEER_FAILED_VERIFICATION:
        error_set(err, ERROR_SYSTEM, "cannot connect");
        return DOWNLOAD_UNREACHABLE;
    default: /* A truncated response or a bad redirect may concern only this file. */
        return DOWNLOAD_FAILED;
    }
}

/* Connects to one peer's IP address, but checks its certificate against the host in --peers. */
static enum download_outcome request_from_peer(struct downloader *downloader, struct error *err)
{
    const struct peer_access *access = downloader->download->peers;
    AUTO_FREE char *token = access->token_path ? token_file_read(access->token_path, err) : NULL;
    if (access->token_path && !token)
        return DOWNLOAD_UNREACHABLE;
    CURL *curl = prepare(downloader, access->url, access->ca_path);
    /* The empty host and port before the address make this CONNECT_TO rule match every URL. */
    AUTO_FREE char *rule = string_format("::%s", downloader->download->address);
    struct curl_slist connect_to = {.data = rule};
    curl_easy_setopt(curl, CURLOPT_CONNECT_TO, &connect_to);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)PEER_CONNECT_TIMEOUT_MS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)PEER_MIN_BYTES_PER_S);
    enum download_outcome outcome = transfer(downloader, err);

    if (downloader->status != 401 && downloader->status != 403)
        return outcome;
    error_set(err, ERROR_INPUT,
              "it answered with HTTP %ld; --peers-token-file needs a token with the role read",
              downloader->status);
    return DOWNLOAD_UNREACHABLE;
}

enum download_outcome download_run(struct downloader *downloader, const struct download *download,
                                   struct error *err)
{
    downloader->download = download;
    downloader->received_bytes = 0;
    downloader->write_failure.kind = ERROR_NONE;
    return (download->peers ? request_from_peer : request_from_server)(downloader, err);
}
