#include "collector/http/admission.h"

#include <arpa/inet.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <strings.h>

#include "collector/http/refusals.h"
#include "shared/base/text.h"
#include "shared/net/net.h"

/* evhttp drops such a connection without a word to anybody. */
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
    refusals_note(fd, "closing the HTTP connection", err.text);
    if (ERR_GET_REASON(code) == SSL_R_HTTP_REQUEST)
        send(fd, use_https, sizeof use_https - 1, MSG_NOSIGNAL);
}

struct bufferevent *admission_start_tls(struct event_base *base, const struct guard *guard)
{
    struct bufferevent *socket = tls_accept(base, guard->tls, -1, false);
    SSL_set_info_callback(bufferevent_openssl_get_ssl(socket), on_handshake_step);
    return socket;
}

static const char *header_of(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

/* An address is as good as localhost: only a name can be rebound. */
static bool is_foreign_name(const char *host)
{
    struct in_addr address;
    return host[0] != '[' && strcasecmp(host, "localhost") != 0 &&
           inet_pton(AF_INET, host, &address) != 1;
}

/* Loopback keeps other machines out, but not the pages in the user's browser. These can send
 * requests from their own origin, or point their own name at 127.0.0.1, though under that name
 * the browser has no token to add. */
static bool check_web_origin(struct evhttp_request *request, bool needs_token, struct error *err)
{
    const char *origin = header_of(request, "Origin");
    const char *authority = header_of(request, "Host");
    if (origin) {
        const char *theirs = text_after(origin, "http://") ?: text_after(origin, "https://");
        if (!theirs || !authority || strcasecmp(theirs, authority) != 0)
            return error_set(err, ERROR_INPUT, "requests from other web origins are refused");
    }
    const char *host = evhttp_request_get_host(request);
    if (needs_token || !host || !is_foreign_name(host))
        return true;
    struct net_address ours = net_bound_address(bufferevent_getfd(exchange_socket(request)));
    return !net_is_local((const struct sockaddr *)&ours.storage) ||
           error_set(err, ERROR_INPUT,
                     "on loopback, address the collector as localhost or by its IP address");
}

/* The token is the password, or the user name if there is no password, as in https://TOKEN@HOST. */
static bool read_basic(const char *encoded, struct token_digest *digest)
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
    return value && strcasecmp(scheme, "Basic") == 0 && read_basic(text_trim(value), digest);
}

static int judge(struct evhttp_request *request, const struct guard *guard, enum role role,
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
    return statuses[guard_check_token(guard, read_token(request, &digest) ? &digest : NULL, role,
                                      err)];
}

bool admission_check(struct evhttp_request *request, const struct guard *guard, enum role role)
{
    struct error err;
    int status = role == ROLE_NONE ? HTTP_OK : judge(request, guard, role, &err);
    if (status == HTTP_OK)
        return true;
    refusals_note(bufferevent_getfd(exchange_socket(request)), "refused an HTTP request", err.text);
    if (status == HTTP_STATUS_UNAUTHORIZED) {
        struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
        /* A browser would answer this with a prompt of its own, in place of the page's. */
        if (!text_starts_with(evhttp_request_get_uri(request), "/api/"))
            evhttp_add_header(headers, "WWW-Authenticate", "Basic realm=\"farstack\"");
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer realm=\"farstack\"");
    }
    exchange_reply_error(request, status, "%s", err.text);
    return false;
}
