#include "collector/net/port.h"

/* The options that a port lacks for facing the network, or NULL. */
static const char *find_missing_protection(const struct guard_settings *guard, bool is_for_agents)
{
    if (guard->tokens_path || (is_for_agents && guard->tls.ca))
        return guard->tls.cert ? NULL : "--tls-cert and --tls-key";
    return guard->tls.cert ? "--tokens" : "--tls-cert, --tls-key and --tokens";
}

int port_open(const struct port_request *request, struct net_address_text *address,
              struct error *err)
{
    SCOPED(net_addresses) addresses = {0};
    const char *missing = find_missing_protection(request->guard, request->is_for_agents);
    bool allowed = net_resolve(request->endpoint, &addresses, err);
    ARRAY_EACH (each, addresses.list)
        if (missing && !request->is_insecure &&
            !net_is_local((const struct sockaddr *)&each->storage))
            allowed = error_set(err, ERROR_USAGE,
                                "an address beyond loopback needs TLS and authentication; give "
                                "%s, or --insecure to do without",
                                missing);
    int fd = allowed ? net_listen(request->endpoint, err) : -1;
    if (fd >= 0) {
        struct net_address bound = net_bound_address(fd);
        *address = net_format((const struct sockaddr *)&bound.storage);
    }
    return fd;
}
