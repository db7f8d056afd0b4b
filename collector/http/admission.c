#include "collector/http/admission.h"

#include <arpa/inet.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <strings.h>

#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/net/net.h"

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

void refusals_note(int fd, const char *action, const char *reason)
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
    if (!net_is_local((const struct sockaddr *)&bound.storage))
        return true;
    return error_set(err, ERROR_INPUT,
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

bool admission_check(struct evhttp_request *request, const struct guard *guard, enum role role)
{
    struct error err;
    int status = role == ROLE_NONE ? HTTP_OK : authorize(request, guard, role, &err);
    if (status == HTTP_OK)
        return true;
    refusals_note(bufferevent_getfd(exchange_socket(request)), "refused an HTTP request", err.text);
    if (status == HTTP_STATUS_UNAUTHORIZED) {
        struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
        /* A Basic challenge makes a browser show its own login prompt. The web page, which calls
         * /api/, has a prompt for the token already. */
        if (!text_starts_with(evhttp_request_get_uri(request), "/api/"))
            evhttp_add_header(headers, "WWW-Authenticate", "Basic realm=\"farstack\"");
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer realm=\"farstack\"");
    }
    exchange_reply_error(request, status, "%s", err.text);
    return false;
}
