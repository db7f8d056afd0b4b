/* The order in which an agent tries collectors: the names as they are listed, and each name's
 * addresses in an order of this host's own. Looking a name up blocks. One thread a route. */
#pragma once
#include "shared/net/net.h"

struct route {
    char *const *names; /* Borrowed, as is host. */
    size_t name_count;
    const char *host;

    size_t name;
    struct net_addresses addresses;
    size_t next_address;
};

void route_deinit(struct route *route);

const char *route_name(const struct route *route);
/* The address to try now, valid until the next call. NULL if its name cannot be looked up. */
const struct net_address *route_take(struct route *route, struct error *err);
/* Goes on after the address that was taken. False if that was the last; the first is then next. */
bool route_advance(struct route *route);
void route_restart(struct route *route);

/* These two look the name up again, and compare with the address that was taken. */
bool route_has_better(const struct route *route);
bool route_has_other(const struct route *route);

/* Sorts by a hash of host and address. So hosts spread evenly, each keeps its collector, and a
 * collector that comes or goes moves only its own share. The resolver's first family stays first.
 */
void route_rank(struct net_addresses *addresses, const char *host);
