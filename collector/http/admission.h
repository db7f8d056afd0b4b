/* Decides whether an HTTP client is served on one port: it handles TLS, checks each request's web
 * origin and token, and limits the number of connections. Use it only on the event loop's thread.
 *
 * The limit is needed because libevent buffers a request's whole body before the collector can
 * check its token. Connections are kept in two pools: those that have passed a role's check
 * (admitted), and those that have not. When a pool is full, a new member evicts the pool's least
 * recently active connection. Idle unauthenticated clients can therefore neither fill the port nor
 * interrupt an admitted client's download. */
#pragma once
#include "collector/http/exchange.h"
#include "collector/net/guard.h"

/* `guard` is NULL on the Unix socket in the data directory, where no token is needed. */
struct admission *admission_create(const struct guard *guard);
void admission_destroy(struct admission *admission); /* Close the connections first. */

/* The callback for evhttp_set_bevcb. It makes a socket, and tracks it until it closes. */
struct bufferevent *admission_on_connection(struct event_base *base, void *context);
/* Returns whether the request may be served. If it may not, an error response has been sent. */
bool admission_check(struct admission *admission, struct evhttp_request *request, enum role role);
/* Returns the same, but sends, logs and counts nothing. */
bool admission_allows(const struct admission *admission, struct evhttp_request *request,
                      enum role role);

/* Returns a number that is the same for requests with the same token from the same IP address. */
uint64_t admission_identify_client(struct evhttp_request *request);

uint64_t refusals_total(void); /* Counts the refused requests and the closed connections. */
