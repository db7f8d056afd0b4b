#include "collector/cli/http_client.h"

#include <poll.h>
#include <strings.h>
#include <sys/un.h>
#include <unistd.h>

#include "collector/http/queries.h"
#include "collector/net/curl.h"
#include "shared/base/text.h"
#include "shared/net/net.h"

#define MAX_RESPONSE_BYTES (QUERY_MAX_RESULT_MIB * MIB)

enum {
    BUSY_RETRIES = 240,
    BUSY_PAUSE_MS = 250,
    CONNECT_TIMEOUT_S = 15,
    /* The server responds to the last piece of an upload only after it has checked the whole
     * file. */
    REQUEST_TIMEOUT_S = 600,
};

const struct option_spec http_client_options[] = {
    {"server", "URL", "use the collector at this --http address instead"},
    {"token-file", "FILE", "holds the token for it"},
    {"tls-ca", "FILE", "the CA of its certificate (default: the system's)"},
    {0},
};

struct http_client {
    CURL *curl;
    struct curl_slist *headers;
    char *base_url, *name;
    struct net_addresses socket;
    char error_text[CURL_ERROR_SIZE];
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
    return body->size <= MAX_RESPONSE_BYTES ? size * count : 0;
}

static size_t collect_header(char *line, size_t size, size_t count, void *context)
{
    static const char name[] = QUERY_SUMMARY_HEADER ":";
    struct http_response *response = context;
    size_t length = size * count, name_length = sizeof name - 1;
    if (length > name_length && strncasecmp(line, name, name_length) == 0) {
        json_decref(response->summary);
        response->summary = json_loadb(line + name_length, length - name_length, 0, NULL);
    }
    return length;
}

static struct http_client *create(const char *base_url, char *name, const char *ca_path)
{
    struct http_client *client = NEW(struct http_client);
    client->curl = curl_easy_init();
    curl_defaults_apply(client->curl, ca_path, NULL);
    client->base_url = string_copy(base_url);
    for (size_t end = strlen(base_url); end > 0 && base_url[end - 1] == '/'; end--)
        client->base_url[end - 1] = '\0';
    client->name = name;
    client->headers = curl_slist_append(NULL, "Content-Type: application/octet-stream");
    client->headers = curl_slist_append(client->headers, "Expect:");
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, (long)REQUEST_TIMEOUT_S);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, collect_body);
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, collect_header);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, client->error_text);
    return client;
}

/* Returns a copy of the URL without the credentials before an '@', which messages must not show. */
static char *name_of_url(const char *url)
{
    const char *host = strstr(url, "//") + 2;
    const char *at = memrchr(host, '@', strcspn(host, "/"));
    return string_format("%.*s%s", (int)(host - url), url, at ? at + 1 : host);
}

static bool use_token(struct http_client *client, const char *path, struct error *err)
{
    AUTO_FREE char *token = token_file_read(path, err);
    if (!token)
        return error_wrap(err, "--token-file");
    curl_easy_setopt(client->curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(client->curl, CURLOPT_XOAUTH2_BEARER, token);
    return true;
}

static bool check_ca(const struct http_client *client, const char *path, struct error *err)
{
    if (!text_starts_with(client->base_url, "https://"))
        return error_set(err, ERROR_USAGE, "--tls-ca needs a --server that starts with https://");
    return access(path, R_OK) == 0 || error_errno(err, "--tls-ca: reading %s", path);
}

struct http_client *http_client_for_server(const struct options *options, struct error *err)
{
    const char *url = options_text(options, "server", "");
    if (!text_starts_with(url, "http://") && !text_starts_with(url, "https://")) {
        error_set(err, ERROR_USAGE, "--server: '%s' is not a URL such as http://127.0.0.1:7421",
                  url);
        return NULL;
    }
    const char *token_path = options_text(options, "token-file", NULL);
    const char *ca_path = options_text(options, "tls-ca", NULL);
    OWNED(http_client) client = create(url, name_of_url(url), ca_path);
    if ((token_path && !use_token(client, token_path, err)) ||
        (ca_path && !check_ca(client, ca_path, err)))
        return NULL;
    return TAKE(client);
}

struct http_client *http_client_for_data_dir(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/http.sock", data_dir);
    char *name = string_format("the collector of %s", data_dir);
    OWNED(http_client) client = create("http://localhost", name, NULL);
    if (!net_resolve(&(struct net_endpoint){.path = path}, &client->socket, err))
        return NULL;
    const struct sockaddr_un *address = (const void *)&client->socket.list.items[0].storage;
    curl_easy_setopt(client->curl, CURLOPT_UNIX_SOCKET_PATH, address->sun_path);
    curl_easy_setopt(client->curl, CURLOPT_PROXY, "");
    return TAKE(client);
}

void http_client_destroy(struct http_client *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    net_addresses_deinit(&client->socket);
    free(client->base_url);
    free(client->name);
    free(client);
}

const char *http_client_name(const struct http_client *client)
{
    return client->name;
}

void http_response_deinit(struct http_response *response)
{
    buffer_deinit(&response->body);
    json_decref(response->summary);
    json_decref(response->json);
}

const char *http_response_text(const struct http_response *response, const char *key)
{
    return json_string_value(json_object_get(response->json, key)) ?: "";
}

static const char *advice_for(CURLcode code)
{
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return "check --tls-ca, and that the certificate names that host";
    if (code == CURLE_SSL_CONNECT_ERROR)
        return "a collector without --tls-cert takes http://";
    return "check that the collector runs and has that --http address";
}

bool http_client_request(struct http_client *client, const char *method, const char *target,
                         const struct buffer *body, struct http_response *response,
                         struct error *err)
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
    response->body.size = 0;
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response->body);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, response);
    CURLcode code = curl_easy_perform(curl);
    if (code != CURLE_OK)
        return error_set(err, ERROR_SYSTEM, "%s: %s; %s", client->name,
                         *client->error_text ? client->error_text : curl_easy_strerror(code),
                         advice_for(code));
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response->status);
    const char *text = buffer_string(&response->body);
    json_decref(response->json);
    response->json = *text == '{' ? json_loads(text, 0, NULL) : NULL;
    return true;
}

bool http_client_query(struct http_client *client, const char *target, const struct buffer *body,
                       struct http_response *response, struct error *err)
{
    for (int tries = 0;
         http_client_request(client, body ? "POST" : "GET", target, body, response, err); tries++) {
        if (response->status == HTTP_BADREQUEST && *http_response_text(response, "error"))
            return error_set(err, ERROR_USAGE, "%s", http_response_text(response, "error"));
        if (response->status != HTTP_SERVUNAVAIL || !response->json || tries == BUSY_RETRIES)
            return (response->status == HTTP_OK && response->summary) ||
                   http_client_fail(client, response, err);
        poll(NULL, 0, BUSY_PAUSE_MS);
    }
    return false;
}

bool http_client_fail(const struct http_client *client, const struct http_response *response,
                      struct error *err)
{
    const char *message = http_response_text(response, "error");
    if (response->status == HTTP_STATUS_UNPROCESSABLE)
        return error_set(err, ERROR_INPUT, "%s", message);
    return error_set(err, ERROR_SYSTEM, "%s answered with HTTP %ld: %s", client->name,
                     response->status,
                     *message ? message : "is that the --http address of a farstack collector?");
}
