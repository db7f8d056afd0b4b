/* One request as a route's handler gets it, and the ways to answer. For the event loop's thread. */
#pragma once
#include <event2/http.h>
#include <jansson.h>

#include "collector/http/server.h"

/* libevent 2.1 names only some. */
enum {
    HTTP_STATUS_ACCEPTED = 202,
    HTTP_STATUS_UNAUTHORIZED = 401,
    HTTP_STATUS_FORBIDDEN = 403,
    HTTP_STATUS_CONFLICT = 409,
    HTTP_STATUS_UNPROCESSABLE = 422,
};

struct exchange {
    struct evhttp_request *request; /* Lives until it is answered; the rest only for the call. */
    const char *rest;               /* Of the path, after the route's. */
    const struct http_settings *settings;
    struct file_uploads *uploads;
    struct answers *answers;
};

/* Sends the request's output buffer, or for HEAD only the headers. */
void exchange_reply(struct evhttp_request *request, int status, const char *content_type);
void exchange_reply_text(struct evhttp_request *request, int status, const char *line);
/* Takes over the reference. */
void exchange_reply_json(struct evhttp_request *request, int status, json_t *body);
/* The body is {"error": TEXT}. */
void exchange_reply_error(struct evhttp_request *request, int status, const char *format, ...)
    PRINTF_LIKE(3);

struct bufferevent *exchange_socket(struct evhttp_request *request);
void exchange_add_number(struct evhttp_request *request, const char *header, uint64_t value);
/* The decoded value of a query parameter as valid UTF-8, or NULL. The caller frees it. */
char *exchange_parameter(struct evhttp_request *request, const char *name);
/* Leaves the count alone if the parameter is absent. */
bool exchange_count(struct evhttp_request *request, const char *name, uint64_t most,
                    uint64_t *count, struct error *err);
