/* An HTTP request as a route's handler receives it, the functions that read its parameters and send
 * its response, and the handlers that keep no state. Use them only on the event loop's thread. */
#pragma once
#include <event2/http.h>
#include <jansson.h>

#include "collector/http/server.h"

/* Status codes that libevent 2.1 has no names for. */
enum {
    HTTP_STATUS_ACCEPTED = 202,
    HTTP_STATUS_UNAUTHORIZED = 401,
    HTTP_STATUS_FORBIDDEN = 403,
    HTTP_STATUS_CONFLICT = 409,
    HTTP_STATUS_UNPROCESSABLE = 422,
};

/* This struct is valid only during the call of the handler. */
struct exchange {
    struct evhttp_request *request; /* Valid until the response is sent. */
    const char *path_suffix;        /* The part of the path after the route's prefix. */
    const struct http_settings *settings;
    struct file_uploads *uploads;
    struct queries *queries;
    struct readiness *readiness;
    struct admission *admission;
    struct boost_routes *boost_routes;
};

void metrics_serve(struct exchange *exchange);
/* Handles /buildid/ID/debuginfo, /buildid/ID/executable and /buildid/ID/names. */
void buildid_serve(struct exchange *exchange);
/* Tells another collector which binaries have gained a file here since it last asked. */
void buildid_serve_offers(struct exchange *exchange);

/* Sends the request's output buffer as the response. For HEAD it sends only the headers. */
void exchange_reply(struct evhttp_request *request, int status, const char *content_type);
void exchange_reply_text(struct evhttp_request *request, int status, const char *line);
/* Sends a JSON response, and releases the caller's reference to `body`. */
void exchange_reply_json(struct evhttp_request *request, int status, json_t *body);
/* Sends a response whose body is {"error": TEXT}. */
void exchange_reply_error(struct evhttp_request *request, int status, const char *format, ...)
    PRINTF_LIKE(3);

struct bufferevent *exchange_socket(struct evhttp_request *request);
/* These add a header to the response. */
void exchange_add_header(struct evhttp_request *request, const char *name, const char *value);
void exchange_add_number(struct evhttp_request *request, const char *header, uint64_t value);
/* Returns a decoded copy of a query parameter as valid UTF-8, or NULL if it is absent. */
char *exchange_parameter(struct evhttp_request *request, const char *name);
/* Parses a query parameter as a number up to `max`. If it is absent, *count is unchanged. */
bool exchange_count(struct evhttp_request *request, const char *name, uint64_t max, uint64_t *count,
                    struct error *err);
