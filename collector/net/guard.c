#include "collector/net/guard.h"

#include "shared/base/log.h"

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
    if (!digest) {
        error_set(err, ERROR_INPUT, "a token with the role %s is required; see --token-file",
                  role_name(role));
        return GUARD_UNKNOWN;
    }
    const struct token *token = tokens_find(&guard->tokens, digest);
    if (!token) {
        error_set(err, ERROR_INPUT,
                  "the token is unknown or revoked; it must be in the collector's --tokens file");
        return GUARD_UNKNOWN;
    }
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
    return (!guard->settings.tls.ca || tls_check_client(socket, guard->tls, host, err)) &&
           guard_check_token(guard, digest, ROLE_AGENT, err) == GUARD_ALLOWED;
}
