/* The agent's token and TLS settings. The files are read again for each connection, so they can be
 * renewed without a restart. Credentials are not thread-safe. */
#pragma once
#include "shared/net/tls.h"

extern const struct option_spec credentials_options[];

struct credentials {
    char *token; /* NULL if the agent has none. */

    /* Private. */
    const char *token_path;
    struct tls_files files;
    SSL_CTX *context;
    bool uses_tls, has_warned;
    bool is_fresh; /* Set until the first connection, which need not read the files again. */
};

/* Borrows the options, and fails if a file that they name cannot be used. credentials must start
 * zeroed, and needs credentials_deinit even after a failure. */
bool credentials_init(struct credentials *credentials, const struct options *options,
                      struct error *err);
void credentials_deinit(struct credentials *credentials);

/* Takes ownership of a connecting socket, and adds TLS if that is configured. address must be
 * well-formed. The result reports BEV_EVENT_CONNECTED when the agent can send its hello. */
struct bufferevent *credentials_connect(struct credentials *credentials, struct event_base *base,
                                        int fd, const char *address);
