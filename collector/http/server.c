#include "collector/http/server.h"

#include <event2/buffer.h>

#include "collector/binaries/offers.h"
#include "collector/http/admission.h"
#include "collector/http/boost_routes.h"
#include "collector/http/file_uploads.h"
#include "collector/http/queries.h"
#include "collector/http/readiness.h"
#include "collector/web/page.h"
#include "shared/base/text.h"
#include "shared/net/net.h"

enum {
    IDLE_TIMEOUT_S = 30,
    MAX_HEADER_BYTES = 16384,
    READ_METHODS = EVHTTP_REQ_GET | EVHTTP_REQ_HEAD,
};

struct route {
    const char *path; /* If it ends in a slash and is not the root, it matches all paths below. */
    unsigned methods;
    enum role role;
    void (*serve)(struct exchange *exchange);
    bool needs_collector; /* `farstack serve` responds to such a route with status 404. */
};

struct port {
    struct http_server *server;
    struct evhttp *http;
    struct admission *admission;
};

struct http_server {
    struct http_settings settings;
    ARRAY(struct port *) ports;
    struct file_uploads *uploads;
    struct queries *queries;
    struct readiness *readiness;
    struct boost_routes *boost_routes; /* NULL in `farstack serve`, as `uploads` is. */
};

static void serve_health(struct exchange *exchange)
{
    exchange_reply_text(exchange->request, HTTP_OK, "ok");
}

/* The page needs no token, because it contains no data. Its script asks the user for one. */
static void serve_page(struct exchange *exchange)
{
    AUTO_FREE char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (out) {
        page_write(NULL, out);
        fclose(out);
    }
    exchange_add_header(exchange->request, "Content-Security-Policy", "frame-ancestors 'none'");
    exchange_add_header(exchange->request, "Referrer-Policy", "no-referrer");
    exchange_add_header(exchange->request, "Cache-Control", "no-cache");
    evbuffer_add(evhttp_request_get_output_buffer(exchange->request), text ?: "", size);
    exchange_reply(exchange->request, HTTP_OK, "text/html; charset=utf-8");
}

/* A request is served by the first route that matches its path and its method. */
static const struct route routes[] = {
    {"/", READ_METHODS, ROLE_NONE, serve_page},
    {"/healthz", READ_METHODS, ROLE_NONE, serve_health},
    {"/readyz", READ_METHODS, ROLE_NONE, readiness_serve},
    {"/metrics", READ_METHODS, ROLE_READ, metrics_serve, .needs_collector = true},
    {"/buildid/", READ_METHODS, ROLE_READ, buildid_serve, .needs_collector = true},
    {OFFERS_PATH, READ_METHODS, ROLE_READ, buildid_serve_offers, .needs_collector = true},
    {FILE_UPLOADS_PATH, READ_METHODS, ROLE_UPLOAD, file_uploads_describe, .needs_collector = true},
    {FILE_UPLOADS_PATH, EVHTTP_REQ_PUT, ROLE_UPLOAD, file_uploads_receive, .needs_collector = true},
    {BOOSTS_PATH, READ_METHODS, ROLE_READ, boost_routes_list, .needs_collector = true},
    {BOOSTS_PATH, EVHTTP_REQ_POST, ROLE_ADMIN, boost_routes_start, .needs_collector = true},
    {BOOSTS_PATH "/", EVHTTP_REQ_DELETE, ROLE_ADMIN, boost_routes_cancel, .needs_collector = true},
    {QUERIES_PATH, READ_METHODS | EVHTTP_REQ_POST, ROLE_READ, queries_serve},
};

/* Returns the part of `path` after the route's own path, or NULL if the route does not match. */
static const char *match_path(const struct route *route, const char *path)
{
    const char *rest = text_after(path, route->path);
    if (!rest || *rest == '\0')
        return rest;
    bool is_prefix = strcmp(route->path, "/") != 0 && text_ends_with(route->path, "/");
    return is_prefix ? rest : NULL;
}

static void on_request(struct evhttp_request *request, void *context)
{
    const struct port *port = context;
    struct http_server *server = port->server;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request)) ?: "";
    bool path_exists = false;
    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        const char *rest = match_path(route, path);
        path_exists |= rest != NULL;
        if (!rest || !(route->methods & evhttp_request_get_command(request)))
            continue;
        if (!admission_check(port->admission, request, route->role))
            return;
        if (route->needs_collector && !server->settings.catalog)
            exchange_reply_error(request, HTTP_NOTFOUND,
                                 "only farstack-collector serves this path");
        else
            route->serve(&(struct exchange){request, rest, &server->settings, server->uploads,
                                            server->queries, server->readiness, port->admission,
                                            server->boost_routes});
        return;
    }
    if (path_exists)
        exchange_reply_error(request, HTTP_BADMETHOD, "this path does not take that method");
    else
        exchange_reply_error(request, HTTP_NOTFOUND, "there is nothing at this path");
}

struct http_server *http_server_create(const struct http_settings *settings)
{
    struct http_server *server = NEW(struct http_server);
    server->settings = *settings;
    server->uploads = settings->catalog ? file_uploads_create(&server->settings) : NULL;
    server->boost_routes = settings->ingest ? boost_routes_create(settings) : NULL;
    server->queries = queries_create(&server->settings);
    server->readiness = readiness_create(&server->settings);
    return server;
}

void http_server_destroy(struct http_server *server)
{
    if (!server)
        return;
    if (server->uploads)
        file_uploads_destroy(server->uploads);
    if (server->boost_routes)
        boost_routes_destroy(server->boost_routes);
    ARRAY_EACH (port, server->ports) {
        evhttp_free((*port)->http);
        admission_destroy((*port)->admission);
        free(*port);
    }
    ARRAY_FREE(server->ports);
    queries_destroy(server->queries);
    readiness_destroy(server->readiness);
    free(server);
}

void http_server_listen(struct http_server *server, int fd, struct guard *guard)
{
    struct evhttp *http = evhttp_new(server->settings.base);
    struct port *port = ARRAY_PUSH(server->ports, NEW(struct port));
    *port = (struct port){server, http, admission_create(guard)};
    evhttp_set_timeout(http, IDLE_TIMEOUT_S);
    evhttp_set_max_headers_size(http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http, FILE_UPLOADS_PIECE_BYTES);
    evhttp_set_allowed_methods(http,
                               READ_METHODS | EVHTTP_REQ_PUT | EVHTTP_REQ_POST | EVHTTP_REQ_DELETE);
    evhttp_set_gencb(http, on_request, port);
    evhttp_set_bevcb(http, admission_on_connection, port->admission);
    /* Connections inherit TCP_NODELAY. Without it, a body sent after its headers would be
     * delayed. */
    net_set_no_delay(fd);
    evhttp_accept_socket(http, fd);
}

bool http_server_is_busy(const struct http_server *server)
{
    return file_uploads_are_active(server->uploads);
}
