/* A route is the order in which an agent tries collectors: the names as the user listed them, and
 * each name's addresses as route_rank sorts them. DNS lookups block. It is not thread-safe. */
#pragma once
#include "shared/net/net.h"

struct route {
    char *const *names; /* The route borrows names and host. */
    size_t name_count;
    const char *host;

    size_t name; /* The index of the current name. */
    struct net_addresses addresses;
    size_t next_address;
};

const char *route_name(const struct route *route);
/* Returns the address to try now, valid until the next call, or NULL if DNS fails. */
const struct net_address *route_take(struct route *route, struct error *err);
/* Moves to the next address or name. After the last one, it restarts and returns false. */
bool route_advance(struct route *route);
/* Goes back to the first name, and frees all of the route's memory. */
void route_restart(struct route *route);

/* These two look up the current collector's name in DNS again. route_has_better returns whether
 * this host prefers another collector, and route_has_other whether there is any other at all. */
bool route_has_better(const struct route *route);
bool route_has_other(const struct route *route);

/* Sorts addresses by a hash of the host name and the address (rendezvous hashing), so that hosts
 * spread evenly, and adding or removing a collector moves only that collector's share of them. The
 * address family that the resolver listed first stays first. */
void route_rank(struct net_addresses *addresses, const char *host);
