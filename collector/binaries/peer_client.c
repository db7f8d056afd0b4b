#include "collector/binaries/peer_client.h"

#include <unistd.h>

#include "collector/net/curl.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/net/tokens.h"

enum {
    CONNECT_TIMEOUT_MS = 3000,
    MAX_KEPT_CONNECTIONS = 64,
    MIN_BYTES_A_SECOND = 1024,
};

struct peer_client {
    const struct peer_access *access;
    CURL *curl;
    char problem[CURL_ERROR_SIZE];

    const struct peer_request *request;
    uint64_t received_bytes;
    struct error write_failure;
};

bool peer_access_check(struct peer_access *access, struct error *err)
{
    struct net_endpoint *endpoint = &access->endpoint;
    const char *secure = text_after(access->url, "https://");
    const char *rest = secure ?: text_after(access->url, "http://") ?: "";
    AUTO_FREE char *authority = string_copy_n(rest, strlen(rest) - text_ends_with(rest, "/"));
    if (strchr(authority, '@') ||
        !net_endpoint_parse(endpoint, authority, secure ? 443 : 80, err) || !*endpoint->host)
        return error_set(err, ERROR_USAGE, "--peers takes a URL such as https://NAME:7421");
    if (access->ca_path && !secure)
        return error_set(err, ERROR_USAGE, "--peers-ca needs an https:// URL in --peers");
    if (access->ca_path && euidaccess(access->ca_path, R_OK) != 0)
        return error_errno(err, "--peers-ca: reading %s", access->ca_path);
    AUTO_FREE char *token = access->token_path ? token_file_read(access->token_path, err) : NULL;
    return token || !access->token_path || error_wrap(err, "--peers-token-file");
}

static size_t receive(char *bytes, size_t one, size_t size, void *context)
{
    (void)one;
    struct peer_client *client = context;
    const struct peer_request *request = client->request;
    client->received_bytes += size;
    if (client->received_bytes > request->max_bytes)
        error_set(&client->write_failure, ERROR_INPUT, "%s",
                  request->fd ? "the file is larger than --debuginfod-max-size"
                              : "its answer is too long");
    else if (request->text)
        buffer_append(request->text, bytes, size);
    else if (!file_write_all(*request->fd, bytes, size))
        error_errno(&client->write_failure, "saving the file");
    return client->write_failure.kind == ERROR_NONE ? size : 0;
}

struct peer_client *peer_client_create(const struct peer_access *access, int64_t stall_ms,
                                       const atomic_bool *stop)
{
    struct peer_client *client = NEW(struct peer_client);
    CURL *curl = curl_easy_init();
    *client = (struct peer_client){access, curl};
    curl_defaults_apply(curl, access->ca_path, stop);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_MAXCONNECTS, (long)MAX_KEPT_CONNECTIONS);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, (long)CONNECT_TIMEOUT_MS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)MIN_BYTES_A_SECOND);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)((stall_ms + 999) / 1000));
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, client);
    return client;
}

void peer_client_destroy(struct peer_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    free(client);
}

static enum peer_outcome judge(const struct peer_client *client, CURLcode code, struct error *err)
{
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    if (client->write_failure.kind != ERROR_NONE) {
        *err = client->write_failure;
        return PEER_FAILED;
    }
    if (status == 401 || status == 403) {
        error_set(err, ERROR_INPUT,
                  "it answered with HTTP %ld; --peers-token-file needs a token with the role read",
                  status);
        return PEER_UNUSABLE;
    }
    if (status >= 300) {
        error_set(err, ERROR_INPUT, "it answered with HTTP %ld", status);
        return status == 404 ? PEER_LACKS_IT : PEER_FAILED;
    }
    if (code == CURLE_OK)
        return PEER_ANSWERED;
    error_set(err, ERROR_SYSTEM, "%s",
              *client->problem ? client->problem : curl_easy_strerror(code));
    return PEER_UNUSABLE;
}

enum peer_outcome peer_client_get(struct peer_client *client, const struct peer_request *request,
                                  struct error *err)
{
    const struct peer_access *access = client->access;
    AUTO_FREE char *token = access->token_path ? token_file_read(access->token_path, err) : NULL;
    if (access->token_path && !token)
        return PEER_UNUSABLE;
    AUTO_FREE char *url =
        string_format("%s%s", access->url, request->path + text_ends_with(access->url, "/"));
    AUTO_FREE char *detour = string_format("::%s", request->address);
    struct curl_slist detours = {detour};
    bool wants_body = request->text || request->fd;
    client->request = request;
    client->received_bytes = 0;
    client->write_failure = (struct error){0};

    curl_easy_setopt(client->curl, CURLOPT_URL, url);
    curl_easy_setopt(client->curl, CURLOPT_XOAUTH2_BEARER, token);
    curl_easy_setopt(client->curl, wants_body ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    /* A miss is the usual answer to HEAD, and failing on it would cost the connection. */
    curl_easy_setopt(client->curl, CURLOPT_FAILONERROR, (long)wants_body);
    curl_easy_setopt(client->curl, CURLOPT_CONNECT_TO, &detours);
    CURLcode code = curl_easy_perform(client->curl);
    curl_easy_setopt(client->curl, CURLOPT_CONNECT_TO, NULL);
    return judge(client, code, err);
}

uint64_t peer_client_header(const struct peer_client *client, const char *name)
{
    struct curl_header *header;
    return curl_easy_header(client->curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK
               ? strtoull(header->value, NULL, 10)
               : 0;
}
