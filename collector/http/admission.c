#include "collector/http/admission.h"

#include <arpa/inet.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <strings.h>
#include <sys/queue.h>

#include "shared/base/log.h"
#include "shared/base/map.h"
#include "shared/base/text.h"
#include "shared/net/net.h"

#define MAX_IN_POOL 128

struct pool {
    TAILQ_HEAD(, client) members; /* The least recently active client is first. */
    size_t count;
    const char *eviction_reason;
};

struct client {
    TAILQ_ENTRY(client) link;
    struct pool *pool;
    struct bufferevent *socket;
    /* The event that runs on_attach, or NULL once it has run. Until then, the client holds a
     * reference to the socket. */
    struct event *attach_event;
    struct evhttp_connection *connection;
};

struct admission {
    const struct guard *guard;
    struct pool unadmitted, admitted;
};

/* These are shared by all ports, because the process has one log and one set of metrics. */
static uint64_t refusal_count;
static struct log_budget refusal_log = {"HTTP refusals"};

static struct net_address_text describe_peer(int fd)
{
    struct net_address peer = {.length = sizeof peer.storage};
    if (getpeername(fd, (struct sockaddr *)&peer.storage, &peer.length) != 0)
        return (struct net_address_text){"a client that has left"};
    return net_format((const struct sockaddr *)&peer.storage);
}

/* Only a few refusals are logged each minute, because anybody who can connect can cause them. */
static void note_refusal(int fd, const char *action, const char *reason)
{
    refusal_count++;
    if (log_budget_take(&refusal_log))
        log_warning("%s from %s: %s", action, describe_peer(fd).text, reason);
}

uint64_t refusals_total(void)
{
    return refusal_count;
}

/* Logs a TLS handshake that fails, because evhttp would drop the connection silently. If the client
 * spoke plain HTTP, it also gets a response that tells it to use HTTPS. */
static void on_handshake_step(const SSL *session, int step, int result)
{
    static const char use_https[] = "HTTP/1.0 400 Bad Request\r\n"
                                    "Content-Type: application/json\r\nContent-Length: 50\r\n\r\n"
                                    "{\"error\": \"this port requires TLS; use https://\"}\n";
    unsigned long code = ERR_peek_error();
    if (step != SSL_CB_ACCEPT_EXIT || result > 0 || ERR_GET_LIB(code) != ERR_LIB_SSL)
        return;
    int fd = SSL_get_fd(session);
    struct error err;
    tls_describe_failure(session, code, &err);
    note_refusal(fd, "closing the HTTP connection", err.text);
    if (ERR_GET_REASON(code) == SSL_R_HTTP_REQUEST)
        send(fd, use_https, sizeof use_https - 1, MSG_NOSIGNAL);
}

static void leave_pool(struct client *client)
{
    TAILQ_REMOVE(&client->pool->members, client, link);
    client->pool->count--;
}

static void release_attach_event(struct client *client)
{
    event_free(client->attach_event);
    client->attach_event = NULL;
    bufferevent_decref(client->socket);
}

static void delete_client(struct client *client)
{
    if (client->attach_event)
        release_attach_event(client);
    if (client->connection)
        evhttp_connection_set_closecb(client->connection, NULL, NULL);
    leave_pool(client);
    free(client);
}

/* Adds the client to the end of a pool, and evicts the oldest client if the pool is then too large.
 * Shutting the socket down makes evhttp believe that the peer has left, so evhttp frees the
 * connection itself. */
static void join_pool(struct client *client, struct pool *pool)
{
    client->pool = pool;
    TAILQ_INSERT_TAIL(&pool->members, client, link);
    pool->count++;
    if (pool->count > MAX_IN_POOL) {
        struct client *oldest = TAILQ_FIRST(&pool->members);
        int fd = bufferevent_getfd(oldest->socket);
        note_refusal(fd, "closing the HTTP connection", pool->eviction_reason);
        shutdown(fd, SHUT_RDWR);
        delete_client(oldest);
    }
}

static void on_close(struct evhttp_connection *connection, void *client)
{
    (void)connection;
    delete_client(client);
}

/* Finds the evhttp connection that owns the client's socket, in order to learn when it closes.
 * libevent 2.1 does not expose a connection until its first request is complete. But it stores the
 * connection as the argument of the socket's callbacks, and clears that argument when it frees the
 * socket. */
static void on_attach(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct client *client = context;
    void *connection = NULL;
    bufferevent_getcb(client->socket, NULL, NULL, NULL, &connection);
    release_attach_event(client);
    client->connection = connection;
    if (connection)
        evhttp_connection_set_closecb(connection, on_close, client);
    else
        delete_client(client);
}

struct bufferevent *admission_on_connection(struct event_base *base, void *context)
{
    struct admission *admission = context;
    struct bufferevent *socket;
    if (admission->guard && admission->guard->tls) {
        socket = tls_accept(base, admission->guard->tls, -1, false);
        SSL_set_info_callback(bufferevent_openssl_get_ssl(socket), on_handshake_step);
    } else {
        socket = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    }
    if (!socket)
        return NULL;
    struct client *client = NEW(struct client);
    client->socket = socket;
    bufferevent_incref(socket);
    client->attach_event = event_new(base, -1, 0, on_attach, client);
    event_active(client->attach_event, 0, 0);
    join_pool(client, &admission->unadmitted);
    return socket;
}

static struct client *find_client(const struct pool *pool,
                                  const struct evhttp_connection *connection)
{
    struct client *client = TAILQ_FIRST(&pool->members);
    while (client && client->connection != connection)
        client = TAILQ_NEXT(client, link);
    return client;
}

static void admit(struct admission *admission, const struct evhttp_connection *connection)
{
    struct client *client = find_client(&admission->admitted, connection)
                                ?: find_client(&admission->unadmitted, connection);
    if (!client) /* The client was evicted while its request was being read. */
        return;
    leave_pool(client);
    join_pool(client, &admission->admitted);
}

static const char *header_of(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

/* Returns whether the host is a DNS name, which its owner could point at 127.0.0.1. That is not
 * possible for an IP address or for localhost. */
static bool can_be_rebound(const char *host)
{
    struct in_addr address;
    return host[0] != '[' && strcasecmp(host, "localhost") != 0 &&
           inet_pton(AF_INET, host, &address) != 1;
}

/* Protects the collector from the web pages in the user's own browser, which can reach loopback.
 *
 * Such a page can send a cross-origin request, so the Origin header must match the Host header. It
 * can also point its own DNS name at 127.0.0.1 (DNS rebinding), so on loopback the Host must not be
 * a DNS name. The second check is skipped when tokens are required, because the browser has no
 * token to send under the page's name. */
static bool check_web_origin(struct evhttp_request *request, bool needs_token, struct error *err)
{
    const char *origin = header_of(request, "Origin");
    const char *authority = header_of(request, "Host");
    if (origin) {
        const char *origin_authority =
            text_after(origin, "http://") ?: text_after(origin, "https://");
        if (!origin_authority || !authority || strcasecmp(origin_authority, authority) != 0)
            return error_set(err, ERROR_INPUT, "requests from other web origins are refused");
    }
    const char *host = evhttp_request_get_host(request);
    if (needs_token || !host || !can_be_rebound(host))
        return true;
    struct net_address bound = net_bound_address(bufferevent_getfd(exchange_socket(request)));
    return !net_is_local((const struct sockaddr *)&bound.storage) ||
           error_set(err, ERROR_INPUT,
                     "on loopback, address the collector as localhost or by its IP address");
}

/* Reads the token from Basic credentials. The token is the password, or the user name if there is
 * no password, as in https://TOKEN@HOST. */
static bool read_basic_token(const char *encoded, struct token_digest *digest)
{
    size_t length = strlen(encoded);
    AUTO_FREE char *user = memory_zeroed(length + 1, 1);
    if (EVP_DecodeBlock((uint8_t *)user, (const uint8_t *)encoded, (int)length) <= 0)
        return false;
    char *password = user;
    strsep(&password, ":");
    *digest = token_digest(password && *password ? password : user);
    return true;
}

static bool read_token(struct evhttp_request *request, struct token_digest *digest)
{
    AUTO_FREE char *scheme = string_copy(header_of(request, "Authorization") ?: "");
    char *value = scheme;
    strsep(&value, " ");
    if (value && strcasecmp(scheme, "Bearer") == 0) {
        *digest = token_digest(text_trim(value));
        return true;
    }
    return value && strcasecmp(scheme, "Basic") == 0 && read_basic_token(text_trim(value), digest);
}

/* Returns HTTP_OK if the request may be served, and otherwise the status to refuse it with. */
static int authorize(struct evhttp_request *request, const struct guard *guard, enum role role,
                     struct error *err)
{
    bool needs_token = guard && guard->settings.tokens_path;
    if (!check_web_origin(request, needs_token, err))
        return HTTP_STATUS_FORBIDDEN;
    if (!needs_token)
        return HTTP_OK;
    static const int statuses[] = {[GUARD_ALLOWED] = HTTP_OK,
                                   [GUARD_UNKNOWN] = HTTP_STATUS_UNAUTHORIZED,
                                   [GUARD_WRONG_ROLE] = HTTP_STATUS_FORBIDDEN};
    struct token_digest digest;
    bool has_token = read_token(request, &digest);
    return statuses[guard_check_token(guard, has_token ? &digest : NULL, role, err)];
}

bool admission_allows(const struct admission *admission, struct evhttp_request *request,
                      enum role role)
{
    struct error ignored;
    return authorize(request, admission->guard, role, &ignored) == HTTP_OK;
}

uint64_t admission_identify_client(struct evhttp_request *request)
{
    char *address = NULL;
    uint16_t port;
    evhttp_connection_get_peer(evhttp_request_get_connection(request), &address, &port);
    AUTO_FREE char *identity =
        string_format("%s %s", address ?: "", header_of(request, "Authorization") ?: "");
    return map_key_of_string(identity).low;
}

bool admission_check(struct admission *admission, struct evhttp_request *request, enum role role)
{
    if (role == ROLE_NONE)
        return true;
    struct error err;
    int status = authorize(request, admission->guard, role, &err);
    if (status == HTTP_OK) {
        admit(admission, evhttp_request_get_connection(request));
        return true;
    }
    note_refusal(bufferevent_getfd(exchange_socket(request)), "refused an HTTP request", err.text);
    if (status == HTTP_STATUS_UNAUTHORIZED) {
        /* A Basic challenge makes a browser show its own login prompt. The web page, which calls
         * /api/, has a prompt for the token already. */
        if (!text_starts_with(evhttp_request_get_uri(request), "/api/"))
            exchange_add_header(request, "WWW-Authenticate", "Basic realm=\"farstack\"");
        exchange_add_header(request, "WWW-Authenticate", "Bearer realm=\"farstack\"");
    }
    exchange_reply_error(request, status, "%s", err.text);
    return false;
}

struct admission *admission_create(const struct guard *guard)
{
    struct admission *admission = NEW(struct admission);
    admission->guard = guard;
    TAILQ_INIT(&admission->unadmitted.members);
    TAILQ_INIT(&admission->admitted.members);
    admission->unadmitted.eviction_reason =
        "too many connections have not been admitted, and this one is the oldest";
    admission->admitted.eviction_reason =
        "too many connections are open, and this one has been idle longest";
    return admission;
}

void admission_destroy(struct admission *admission)
{
    /* The only clients left are those whose connection closed before on_attach ran. */
    struct client *next = TAILQ_FIRST(&admission->unadmitted.members);
    while (next) {
        struct client *client = next;
        next = TAILQ_NEXT(client, link);
        delete_client(client);
    }
    free(admission);
}
