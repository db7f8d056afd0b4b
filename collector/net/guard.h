/* Protects the collector's TCP ports. A guard holds the TLS certificate, the clients' CA and the
 * tokens, and decides which clients are accepted. Only the event loop's thread may use it. */
#pragma once
#include "shared/net/net.h"
#include "shared/net/tls.h"
#include "shared/net/tokens.h"

#define DEFAULT_HTTP_PORT 7421

struct guard_settings {
    struct tls_files tls;
    const char *tokens_path; /* NULL if clients need no token. */
};

struct guard {
    struct guard_settings settings; /* The strings are borrowed. */
    SSL_CTX *tls;                   /* NULL without TLS. */
    struct tokens tokens;
};

/* The guard must start as zeroes, and needs guard_deinit even after a failure. */
bool guard_init(struct guard *guard, const struct guard_settings *settings, struct error *err);
void guard_deinit(struct guard *guard);
/* Reads the certificates and the tokens again. If a file is broken, it logs the error and keeps
 * what it had read from that file before. */
void guard_reload(struct guard *guard);

enum guard_verdict {
    GUARD_ALLOWED,
    GUARD_UNKNOWN, /* The client sent no token, or one that is not in the file. */
    GUARD_WRONG_ROLE,
};

/* Checks that a token has the role. `digest` is NULL if the client sent no token. `err` is filled
 * unless the verdict is GUARD_ALLOWED. */
enum guard_verdict guard_check_token(const struct guard *guard, const struct token_digest *digest,
                                     enum role role, struct error *err);
/* Returns whether an agent that calls itself `host` may connect. As far as the settings require
 * them, it checks the use of TLS, the client certificate and the token. */
bool guard_check_agent(const struct guard *guard, struct bufferevent *socket, const char *host,
                       const struct token_digest *digest, struct error *err);

struct port_request {
    const struct net_endpoint *endpoint;
    const struct guard_settings *guard;
    bool is_for_agents; /* Agents may authenticate with a client certificate instead of a token. */
    bool is_insecure;   /* The user gave --insecure. */
};

/* Returns a listening socket and fills in its address, or returns -1. It refuses an address beyond
 * loopback unless the port has both TLS and authentication, or is_insecure is set. */
int port_open(const struct port_request *request, struct net_address_text *address,
              struct error *err);

/* A rate limit for a kind of log line that could otherwise flood the log. */
struct log_budget {
    const char *subject; /* What the lines report, such as "HTTP refusals". The rest starts as 0. */
    uint64_t lines_in_period;
    int64_t period_end_ms;
};

/* Returns whether the caller may log one more line in this minute. The function itself logs a
 * warning when it starts to suppress lines, and later logs how many it suppressed. */
bool log_budget_take(struct log_budget *budget);
