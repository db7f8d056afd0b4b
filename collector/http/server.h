/* The collector's HTTP port. For the event loop's thread. */
#pragma once
#include <event2/event.h>

struct http_server;

/* Takes over a listening socket. */
struct http_server *http_server_create(struct event_base *base, int fd);
void http_server_destroy(struct http_server *server); /* Accepts NULL. */
