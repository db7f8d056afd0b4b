/* Limits the number of HTTP connections on one port. The limit is needed because libevent buffers a
 * request's whole body before the collector can check its token.
 *
 * Connections are kept in two pools: those that have passed a role's check (admitted), and those
 * that have not. When a pool is full, a new member evicts the pool's least recently active
 * connection. Idle unauthenticated clients can therefore neither fill the port nor interrupt an
 * admitted client's download. Only the event loop's thread may call these functions. */
#pragma once
#include <event2/http.h>

struct clients *clients_create(void);
void clients_destroy(struct clients *all); /* Close the connections first. */

/* Starts to track a new socket, which the caller then gives to evhttp. Tracking ends when its
 * connection closes. */
void clients_add(struct clients *all, struct bufferevent *socket);
/* Moves the request's connection to the admitted pool. Call it when the request has passed its
 * role's check. */
void clients_admit(struct clients *all, struct evhttp_request *request);
