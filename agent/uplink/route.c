#include "agent/uplink/route.h"

#include "shared/base/map.h"
#include "shared/wire/wire.h"

struct ranking {
    const char *host;
    sa_family_t first_family;
};

static uint64_t score(const struct net_address *address, const struct ranking *ranking)
{
    AUTO_FREE char *pair = string_format(
        "%s %s", ranking->host, net_format((const struct sockaddr *)&address->storage).text);
    uint64_t is_first_family = address->storage.ss_family == ranking->first_family;
    return is_first_family << 63 | map_key_of_string(pair).low >> 1;
}

static int compare_scores(const void *a, const void *b, void *ranking)
{
    uint64_t score_a = score(a, ranking), score_b = score(b, ranking);
    return COMPARE(score_b, score_a);
}

void route_rank(struct net_addresses *addresses, const char *host)
{
    if (addresses->list.count < 2)
        return;
    struct ranking ranking = {host, addresses->list.items[0].storage.ss_family};
    qsort_r(addresses->list.items, addresses->list.count, sizeof(struct net_address),
            compare_scores, &ranking);
}

static bool look_up(const struct route *route, struct net_addresses *addresses, struct error *err)
{
    struct net_endpoint endpoint;
    if (!net_endpoint_parse(&endpoint, route_name(route), WIRE_DEFAULT_PORT, err) ||
        !net_resolve(&endpoint, addresses, err))
        return false;
    route_rank(addresses, route->host);
    return true;
}

const char *route_name(const struct route *route)
{
    return route->names[route->name];
}

const struct net_address *route_take(struct route *route, struct error *err)
{
    if (route->next_address == 0 && !look_up(route, &route->addresses, err))
        return NULL;
    return &route->addresses.list.items[route->next_address++];
}

void route_restart(struct route *route)
{
    net_addresses_deinit(&route->addresses);
    route->next_address = route->name = 0;
}

bool route_advance(struct route *route)
{
    if (route->next_address < route->addresses.list.count)
        return true;
    size_t next_name = (route->name + 1) % route->name_count;
    route_restart(route);
    route->name = next_name;
    return next_name != 0;
}

/* Resolves the current name again, and returns the address in use. The list stays empty for a Unix
 * socket and when DNS fails, because neither is a reason to change collectors. */
static const struct net_address *look_up_again(const struct route *route,
                                               struct net_addresses *addresses)
{
    const struct net_address *current = &route->addresses.list.items[route->next_address - 1];
    if (current->storage.ss_family != AF_UNIX)
        look_up(route, addresses, &(struct error){0});
    return current;
}

bool route_has_better(const struct route *route)
{
    if (route->name > 0)
        return true;
    SCOPED(net_addresses) addresses = {0};
    const struct net_address *current = look_up_again(route, &addresses);
    /* An address of another family is usually the same collector, or unreachable. */
    ARRAY_EACH (address, addresses.list)
        if (address->storage.ss_family == current->storage.ss_family)
            return !net_address_equal(address, current);
    return false;
}

bool route_has_other(const struct route *route)
{
    if (route->name_count > 1)
        return true;
    SCOPED(net_addresses) addresses = {0};
    const struct net_address *current = look_up_again(route, &addresses);
    ARRAY_EACH (address, addresses.list)
        if (!net_address_equal(address, current))
            return true;
    return false;
}
