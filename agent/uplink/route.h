/* A route is the order in which an agent tries collectors. It tries the names in the order that the
 * user listed them, and the addresses of each name in the order of route_rank. DNS lookups block.
 * Use a route from one thread only. */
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

void route_deinit(struct route *route);

const char *route_name(const struct route *route);
/* Returns the address to try now, which is valid until the next call. Returns NULL if the current
 * name cannot be resolved. */
const struct net_address *route_take(struct route *route, struct error *err);
/* Moves on to the next address or name. After the last one, it goes back to the first and returns
 * false. */
bool route_advance(struct route *route);
void route_restart(struct route *route);

/* These two resolve the current name again. They return whether there is a collector that this host
 * prefers to the current one, and whether there is any other collector at all. */
bool route_has_better(const struct route *route);
bool route_has_other(const struct route *route);

/* Sorts addresses by a hash of the host name and the address (rendezvous hashing). Hosts then
 * spread evenly over the collectors, each host keeps its collector, and adding or removing a
 * collector moves only that collector's share. The address family that the resolver listed first
 * stays first. */
void route_rank(struct net_addresses *addresses, const char *host);
