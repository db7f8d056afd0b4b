/* Decides whether an HTTP client is served: it handles TLS, checks the request's web origin and its
 * token, and counts the refusals. Only the event loop's thread may call these functions. */
#pragma once
#include "collector/http/exchange.h"
#include "collector/net/guard.h"

/* Returns the socket for a new connection to a port with TLS. A failed handshake is logged. */
struct bufferevent *admission_start_tls(struct event_base *base, const struct guard *guard);

/* Returns whether the request may be served. If it may not, an error response has been sent.
 * `guard` is NULL on the Unix socket in the data directory, where no token is needed. */
bool admission_check(struct evhttp_request *request, const struct guard *guard, enum role role);

/* Counts a refused client, and logs "ACTION from PEER: REASON". Only a few refusals are logged each
 * minute, because anybody who can reach the port can cause them. */
void refusals_note(int fd, const char *action, const char *reason);
uint64_t refusals_total(void);
