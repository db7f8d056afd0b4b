/* Bounds the connections of one port, since libevent buffers a request's whole body before its
 * token can be checked. A new connection displaces an old one instead of waiting, and only one that
 * has not been admitted, so idle strangers can neither fill the port nor end anybody's download.
 * For the event loop's thread. */
#pragma once
#include <event2/http.h>

struct clients *clients_create(void);
void clients_destroy(struct clients *all); /* After the connections are closed. */

/* Counts a socket that is about to be given to evhttp, until its connection closes. */
void clients_add(struct clients *all, struct bufferevent *socket);
/* Notes that the request was found to have the role that it needs. */
void clients_admit(struct clients *all, struct evhttp_request *request);
