/* The sockets on which the collector listens for agents, and how many agents its limit on open
 * files allows. Only the event loop's thread may call these functions. */
#pragma once
#include <event2/event.h>

#include "collector/net/guard.h"

/* Takes ownership of the new connection's descriptor. */
typedef void ports_accept_fn(void *context, int fd, const struct sockaddr *peer,
                             const struct guard *guard);

struct ports *ports_create(struct event_base *base, ports_accept_fn *accept, void *context);
void ports_destroy(struct ports *ports); /* Closes the sockets. Accepts NULL. */

/* Takes ownership of a listening socket. The guard is NULL for the local Unix socket. */
void ports_add(struct ports *ports, int fd, const struct guard *guard);
/* While this is set, new connections from the network wait in the kernel's backlog. */
void ports_set_paused(struct ports *ports, bool is_paused);

/* Returns how many connections may be open, so that files remain for the collector's other work. */
size_t ports_max_connections(void);
/* Returns whether one more agent fits beside agent_count others. */
bool ports_check_room(size_t agent_count, struct error *err);
