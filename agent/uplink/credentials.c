#include "agent/uplink/credentials.h"

#include "shared/base/log.h"
#include "shared/net/net.h"
#include "shared/net/tokens.h"

const struct option_spec credentials_options[] = {
    {"token-file", "FILE", "holds this agent's token"},
    {"tls", NULL, "encrypt, and check the collector's certificate; the next three imply it"},
    {"tls-ca", "FILE", "the CA of the collector's certificate (default: the system's)"},
    {"tls-cert", "FILE", "this host's client certificate"},
    {"tls-key", "FILE", "its private key"},
    {0},
};

static bool reload(struct credentials *credentials, struct error *err)
{
    if (credentials->token_path) {
        AUTO_FREE char *token = token_file_read(credentials->token_path, err);
        if (!token)
            return error_wrap(err, "--token-file");
        string_replace(&credentials->token, token);
    }
    if (credentials->uses_tls) {
        SSL_CTX *context = tls_client_context(&credentials->files, err);
        if (!context)
            return false;
        SSL_CTX_free(credentials->context);
        credentials->context = context;
    }
    return true;
}

bool credentials_init(struct credentials *credentials, const struct options *options,
                      struct error *err)
{
    struct tls_files *files = &credentials->files;
    if (!tls_files_from_options(files, options, "tls-ca", err))
        return false;
    credentials->token_path = options_text(options, "token-file", NULL);
    credentials->uses_tls = options_flag(options, "tls") || files->ca || files->cert;
    credentials->is_fresh = true;
    return reload(credentials, err);
}

void credentials_deinit(struct credentials *credentials)
{
    SSL_CTX_free(credentials->context);
    free(credentials->token);
}

struct bufferevent *credentials_connect(struct credentials *credentials, struct event_base *base,
                                        int fd, const char *address)
{
    struct error err;
    bool is_current = credentials->is_fresh || reload(credentials, &err);
    if (!is_current && !credentials->has_warned)
        log_warning("%s; keeping the credentials that were read before", err.text);
    credentials->has_warned = !is_current;
    credentials->is_fresh = false;

    struct net_endpoint endpoint;
    net_endpoint_parse(&endpoint, address, 0, &err);
    if (credentials->uses_tls && !endpoint.path)
        return tls_connect(base, credentials->context, fd, endpoint.host);
    struct bufferevent *socket = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
    bufferevent_socket_connect(socket, NULL, 0);
    return socket;
}
