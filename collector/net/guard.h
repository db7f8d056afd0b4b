/* Who may use the collector's TCP ports: its certificate, the clients' CA and the tokens.
 * For the event loop's thread. */
#pragma once
#include "shared/net/tls.h"
#include "shared/net/tokens.h"

struct guard_settings {
    struct tls_files tls;
    const char *tokens_path; /* NULL if no tokens are asked for. */
};

struct guard {
    struct guard_settings settings; /* Borrowed. */
    SSL_CTX *tls;                   /* NULL without TLS. */
    struct tokens tokens;
};

/* The guard starts as zeroes, and needs guard_deinit even after a failure. */
bool guard_init(struct guard *guard, const struct guard_settings *settings, struct error *err);
void guard_deinit(struct guard *guard);
/* Reads the files again. What is broken is logged, and stays as it was. */
void guard_reload(struct guard *guard);

enum guard_verdict {
    GUARD_ALLOWED,
    GUARD_UNKNOWN,
    GUARD_WRONG_ROLE,
};

/* digest is NULL if the client showed no token. Fills err unless it is allowed. */
enum guard_verdict guard_check_token(const struct guard *guard, const struct token_digest *digest,
                                     enum role role, struct error *err);
/* Everything that is asked of an agent with that host name. */
bool guard_check_agent(const struct guard *guard, struct bufferevent *socket, const char *host,
                       const struct token_digest *digest, struct error *err);
