/* An HTTP request as a route's handler receives it, and the functions that read its parameters and
 * send its response. Only the event loop's thread may call them. */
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
};

/* Sends the request's output buffer as the response. For HEAD it sends only the headers. */
void exchange_reply(struct evhttp_request *request, int status, const char *content_type);
void exchange_reply_text(struct evhttp_request *request, int status, const char *line);
/* Sends a JSON response, and releases the caller's reference to `body`. */
void exchange_reply_json(struct evhttp_request *request, int status, json_t *body);
/* Sends a response whose body is {"error": TEXT}. */
void exchange_reply_error(struct evhttp_request *request, int status, const char *format, ...)
    PRINTF_LIKE(3);

struct bufferevent *exchange_socket(struct evhttp_request *request);
/* Adds a header with a numeric value to the response. */
void exchange_add_number(struct evhttp_request *request, const char *header, uint64_t value);
/* Returns the decoded value of a query parameter as valid UTF-8, or NULL if it is absent. The
 * caller frees the value. */
char *exchange_parameter(struct evhttp_request *request, const char *name);
/* Parses a query parameter as a number from 0 to `max`. If the parameter is absent, it succeeds and
 * leaves `*count` unchanged. */
bool exchange_count(struct evhttp_request *request, const char *name, uint64_t max, uint64_t *count,
                    struct error *err);
