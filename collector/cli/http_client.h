/* A client for a collector's HTTP API, over the network or over the collector's local socket. A
 * client belongs to one thread. */
#pragma once
#include "collector/net/curl.h"
#include "collector/profile/status.h"
#include "shared/net/net.h"
#include "shared/options/options.h"

extern const struct option_spec http_client_options[];
/* Fails if --server is combined with --data or --clickhouse, or if --token-file or --tls-ca is
 * given without --server. */
bool http_client_check_options(const struct options *options, struct error *err);

struct http_client {
    CURL *curl;
    struct curl_slist *headers;
    char *base_url;
    char *name; /* What error messages call the server. */
    struct net_addresses socket;
    char error_text[CURL_ERROR_SIZE];

    /* These hold the latest response. */
    long status;
    struct buffer body;
    json_t *json;    /* NULL unless the body is a JSON object. */
    json_t *summary; /* The parsed Farstack-Summary header of a report, or NULL. */
};

/* These set up a zeroed client, which needs http_client_deinit even after a failure.
 * http_client_init uses --server, and http_client_init_local uses the socket DIR/http.sock. */
bool http_client_init(struct http_client *client, const struct options *options, struct error *err);
bool http_client_init_local(struct http_client *client, const char *data_dir, struct error *err);
void http_client_deinit(struct http_client *client);

/* Returns the string with that key in the JSON of the latest response, or "" if there is none. */
const char *http_client_text(const struct http_client *client, const char *key);

/* Requests a report, with POST if there is a body, and retries while the server is busy. `target`
 * is a path with its parameters. Fails unless the server sends the report. */
bool http_client_query(struct http_client *client, const char *target, const struct buffer *body,
                       struct error *err);
/* Sends a request without a body, and fails unless the response is a JSON object with status 200.
 * `json` holds the response even then. */
bool http_client_call(struct http_client *client, const char *method, const char *target,
                      struct error *err);
bool http_client_pending(struct http_client *client, struct pending_work *work, struct error *err);
/* Uploads a file unless the collector already has it, and returns once it is on the collector's
 * disk. The response then has an "id", and a "state" of "added", "held" or "surpassed". ERROR_INPUT
 * means that only this file is at fault. After any other error, the next file would fail too. */
bool http_client_upload(struct http_client *client, const char *path, struct error *err);
