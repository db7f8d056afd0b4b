/* What an HTTP client must get past: TLS, the checks against web pages, and its token.
 * For the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"
#include "collector/net/guard.h"

/* The socket for a new connection to a port with TLS. It logs a handshake that fails. */
struct bufferevent *admission_start_tls(struct event_base *base, const struct guard *guard);

/* Answers the request itself unless it may be served. guard is NULL on the owner's socket. */
bool admission_check(struct evhttp_request *request, const struct guard *guard, enum role role);
