#include "collector/net/guard.h"

#include <inttypes.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    LOG_PERIOD_MS = 60000,
    LOG_LINES_PER_PERIOD = 20,
};

static bool load_tls(struct guard *guard, struct error *err)
{
    if (!guard->settings.tls.cert)
        return true;
    SSL_CTX *context = tls_server_context(&guard->settings.tls, err);
    if (!context)
        return false;
    if (X509_cmp_current_time(X509_get0_notAfter(SSL_CTX_get0_certificate(context))) < 0)
        log_warning("the certificate %s has expired, so clients will refuse it",
                    guard->settings.tls.cert);
    SSL_CTX_free(guard->tls);
    guard->tls = context;
    return true;
}

static bool load_tokens(struct guard *guard, struct error *err)
{
    const char *path = guard->settings.tokens_path;
    if (path && !tokens_load(&guard->tokens, path, err))
        return error_wrap(err, "--tokens");
    if (path && guard->tokens.list.count == 0)
        log_warning("%s holds no tokens, so every client is refused", path);
    return true;
}

bool guard_init(struct guard *guard, const struct guard_settings *settings, struct error *err)
{
    guard->settings = *settings;
    return load_tls(guard, err) && load_tokens(guard, err);
}

void guard_deinit(struct guard *guard)
{
    SSL_CTX_free(guard->tls);
    tokens_deinit(&guard->tokens);
}

void guard_reload(struct guard *guard)
{
    struct error err;
    if (!load_tls(guard, &err))
        log_error("%s; keeping the old certificates", err.text);
    else if (guard->tls)
        log_info("reloaded the certificates");
    if (!load_tokens(guard, &err))
        log_error("%s; keeping the old tokens", err.text);
    else if (guard->settings.tokens_path)
        log_info("reloaded the tokens: there are %zu", guard->tokens.list.count);
}

enum guard_verdict guard_check_token(const struct guard *guard, const struct token_digest *digest,
                                     enum role role, struct error *err)
{
    if (!guard->settings.tokens_path)
        return GUARD_ALLOWED;
    const struct token *token = digest ? tokens_find(&guard->tokens, digest) : NULL;
    if (!digest)
        error_set(err, ERROR_INPUT, "a token with the role %s is required; see --token-file",
                  role_name(role));
    else if (!token)
        error_set(err, ERROR_INPUT,
                  "the token is unknown or revoked; it must be in the collector's --tokens file");
    if (!token)
        return GUARD_UNKNOWN;
    if (token_has_role(token, role))
        return GUARD_ALLOWED;
    error_set(err, ERROR_INPUT, "the token on line %d of --tokens has the role %s; this needs %s",
              token->line_number, role_name(token->role), role_name(role));
    return GUARD_WRONG_ROLE;
}

bool guard_check_agent(const struct guard *guard, struct bufferevent *socket, const char *host,
                       const struct token_digest *digest, struct error *err)
{
    if (guard->tls && !tls_is_on(socket))
        return error_set(err, ERROR_INPUT, "TLS is required; give the agent --tls or --tls-ca");
    if (guard->settings.tls.ca && !tls_check_client(socket, guard->tls, host, err))
        return false;
    return guard_check_token(guard, digest, ROLE_AGENT, err) == GUARD_ALLOWED;
}

int port_open(const struct port_request *request, struct net_address_text *address,
              struct error *err)
{
    SCOPED(net_addresses) addresses = {0};
    const struct guard_settings *guard = request->guard;
    const char *missing = guard->tls.cert ? "--tokens" : "--tls-cert, --tls-key and --tokens";
    if (guard->tokens_path || (request->is_for_agents && guard->tls.ca))
        missing = guard->tls.cert ? NULL : "--tls-cert and --tls-key";
    bool allowed = net_resolve(request->endpoint, &addresses, err);
    ARRAY_EACH (each, addresses.list)
        if (missing && !request->is_insecure &&
            !net_is_local((const struct sockaddr *)&each->storage))
            allowed = error_set(err, ERROR_USAGE,
                                "an address beyond loopback needs TLS and authentication; give "
                                "%s, or --insecure to do without",
                                missing);
    int fd = allowed ? net_listen(request->endpoint, err) : -1;
    if (fd >= 0) {
        struct net_address bound = net_bound_address(fd);
        *address = net_format((const struct sockaddr *)&bound.storage);
    }
    return fd;
}

bool log_budget_take(struct log_budget *budget)
{
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms >= budget->period_end_ms) {
        if (budget->lines_in_period > LOG_LINES_PER_PERIOD)
            log_warning("%" PRIu64 " earlier %s were not logged",
                        budget->lines_in_period - LOG_LINES_PER_PERIOD, budget->subject);
        budget->period_end_ms = now_ms + LOG_PERIOD_MS;
        budget->lines_in_period = 0;
    }
    budget->lines_in_period++;
    if (budget->lines_in_period == LOG_LINES_PER_PERIOD + 1)
        log_warning("too many %s; for the rest of this minute they are only counted",
                    budget->subject);
    return budget->lines_in_period <= LOG_LINES_PER_PERIOD;
}
