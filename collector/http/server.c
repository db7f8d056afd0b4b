#include "collector/http/server.h"

#include <arpa/inet.h>
#include <event2/bufferevent.h>
#include <strings.h>

#include "collector/http/buildid.h"
#include "collector/http/file_uploads.h"
#include "shared/net.h"
#include "shared/text.h"

enum {
    IDLE_TIMEOUT_S = 30,
    MAX_HEADER_BYTES = 16384,
    READING = EVHTTP_REQ_GET | EVHTTP_REQ_HEAD,
};

/* What a client must be allowed to do. */
enum role {
    ROLE_NONE,
    ROLE_READ,
    ROLE_UPLOAD,
};

struct route {
    const char *path; /* One that ends in a slash matches all below it. */
    unsigned methods;
    enum role role;
    void (*serve)(struct exchange *exchange);
};

struct http_server {
    struct http_settings settings;
    struct evhttp *http;
    struct file_uploads *uploads;
};

static void serve_health(struct exchange *exchange)
{
    exchange_reply_text(exchange->request, HTTP_OK, "ok");
}

static const struct route routes[] = {
    {"/healthz", READING, ROLE_NONE, serve_health},
    {"/buildid/", READING, ROLE_READ, buildid_serve},
    {FILE_UPLOADS_PATH, READING, ROLE_UPLOAD, file_uploads_describe},
    {FILE_UPLOADS_PATH, EVHTTP_REQ_PUT, ROLE_UPLOAD, file_uploads_receive},
};

static bool came_over_loopback(struct evhttp_request *request)
{
    int fd = bufferevent_getfd(
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request)));
    struct net_address address = net_bound_address(fd);
    return net_is_local((const struct sockaddr *)&address.storage);
}

/* An address is as good as localhost: only a name can be rebound. */
static bool is_foreign_name(const char *host)
{
    struct in_addr address;
    return host[0] != '[' && strcasecmp(host, "localhost") != 0 &&
           inet_pton(AF_INET, host, &address) != 1;
}

/* Loopback keeps other machines out, but not the pages in the user's browser. These can send
 * requests from their own origin, or point their own name at 127.0.0.1. NULL if it is allowed. */
static const char *find_objection(struct evhttp_request *request, enum role role)
{
    if (role == ROLE_NONE)
        return NULL;
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    const char *origin = evhttp_find_header(headers, "Origin");
    const char *authority = evhttp_find_header(headers, "Host");
    if (origin) {
        const char *theirs = text_after(origin, "http://") ?: text_after(origin, "https://");
        if (!theirs || !authority || strcasecmp(theirs, authority) != 0)
            return "requests from other web origins are refused";
    }
    const char *host = evhttp_request_get_host(request);
    if (host && is_foreign_name(host) && came_over_loopback(request))
        return "on loopback, address the collector as localhost or by its IP address";
    return NULL;
}

/* Gives what follows the route's path, or NULL. */
static const char *match(const struct route *route, const char *path)
{
    const char *rest = text_after(path, route->path);
    return rest && (!*rest || text_ends_with(route->path, "/")) ? rest : NULL;
}

static void on_request(struct evhttp_request *request, void *context)
{
    struct http_server *server = context;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request)) ?: "";
    bool path_exists = false;
    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        const char *rest = match(route, path);
        path_exists |= rest != NULL;
        if (!rest || !(route->methods & evhttp_request_get_command(request)))
            continue;
        const char *objection = find_objection(request, route->role);
        if (objection)
            exchange_reply_error(request, HTTP_STATUS_FORBIDDEN, "%s", objection);
        else
            route->serve(&(struct exchange){request, rest, &server->settings, server->uploads});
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
    server->uploads = file_uploads_create(&server->settings);
    server->http = evhttp_new(settings->base);
    evhttp_set_timeout(server->http, IDLE_TIMEOUT_S);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, FILE_UPLOADS_PIECE_BYTES);
    evhttp_set_allowed_methods(server->http,
                               READING | EVHTTP_REQ_PUT | EVHTTP_REQ_POST | EVHTTP_REQ_DELETE);
    evhttp_set_gencb(server->http, on_request, server);
    return server;
}

void http_server_destroy(struct http_server *server)
{
    if (!server)
        return;
    file_uploads_destroy(server->uploads);
    evhttp_free(server->http);
    free(server);
}

void http_server_listen(struct http_server *server, int fd)
{
    net_set_no_delay(fd); /* Connections inherit it. Headers and body are written apart. */
    evhttp_accept_socket(server->http, fd);
}

bool http_server_is_busy(const struct http_server *server)
{
    return file_uploads_are_active(server->uploads);
}
