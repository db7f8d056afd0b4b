#include "collector/http/server.h"

#include <event2/buffer.h>
#include <event2/http.h>

#include "shared/memory.h"

enum {
    REQUEST_TIMEOUT_S = 30,
    MAX_REQUEST_BYTES = 65536
};

struct http_server {
    struct evhttp *http;
};

static void on_health(struct evhttp_request *request, void *context)
{
    (void)context;
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", "text/plain");
    evbuffer_add_printf(evhttp_request_get_output_buffer(request), "ok\n");
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

struct http_server *http_server_create(struct event_base *base, int fd)
{
    struct http_server *server = NEW(struct http_server);
    server->http = evhttp_new(base);
    evhttp_set_timeout(server->http, REQUEST_TIMEOUT_S);
    evhttp_set_max_headers_size(server->http, MAX_REQUEST_BYTES);
    evhttp_set_max_body_size(server->http, MAX_REQUEST_BYTES);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_cb(server->http, "/healthz", on_health, server);
    evhttp_accept_socket(server->http, fd);
    return server;
}

void http_server_destroy(struct http_server *server)
{
    if (server)
        evhttp_free(server->http);
    free(server);
}
