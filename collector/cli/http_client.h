/* A client for a collector's HTTP API, over the network or over the collector's local socket. A
 * client belongs to one thread. */
#pragma once
#include <jansson.h>

#include "shared/base/buffer.h"
#include "shared/options/options.h"

extern const struct option_spec http_client_options[];
/* Fails if --server is combined with --data or --clickhouse, or if --token-file or --tls-ca is
 * given without --server. */
bool http_client_check_options(const struct options *options, struct error *err);

struct http_client;

struct http_client *http_client_for_server(const struct options *options, struct error *err);
/* Connects through DIR/http.sock, so a collector must be running on the directory. */
struct http_client *http_client_for_data_dir(const char *data_dir, struct error *err);
void http_client_destroy(struct http_client *client); /* Accepts NULL. */
DEFINE_OWNED(http_client)
/* Returns what error messages should call the server. */
const char *http_client_name(const struct http_client *client);

/* A response. It starts zeroed, and can be reused for further requests. */
struct http_response {
    long status;
    struct buffer body;
    json_t *json;    /* NULL unless the body is a JSON object. */
    json_t *summary; /* The parsed Farstack-Summary header of a report, or NULL. */
};

void http_response_deinit(struct http_response *response);
/* Returns the string with that key in the JSON body, or "" if there is none. */
const char *http_response_text(const struct http_response *response, const char *key);

/* Sends one request. `target` is a path with its parameters, and `body` may be NULL. Any response
 * counts as success, whatever its status. */
bool http_client_request(struct http_client *client, const char *method, const char *target,
                         const struct buffer *body, struct http_response *response,
                         struct error *err);
/* Requests a report, with POST if there is a body, and retries while the server is busy. Fails
 * unless the server sends the report. */
bool http_client_query(struct http_client *client, const char *target, const struct buffer *body,
                       struct http_response *response, struct error *err);
/* Sets the error for an unexpected response, and returns false. The error is ERROR_INPUT if the
 * server rejected the request's content. */
bool http_client_fail(const struct http_client *client, const struct http_response *response,
                      struct error *err);
