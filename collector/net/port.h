/* Opens TCP ports, and keeps unprotected ones off the network. */
#pragma once
#include "collector/net/guard.h"
#include "shared/net/net.h"

enum {
    DEFAULT_HTTP_PORT = 7421
};

struct port_request {
    const struct net_endpoint *endpoint;
    const struct guard_settings *guard;
    bool is_for_agents; /* Their certificates are as good as tokens. */
    bool is_insecure;   /* The user accepts a lack of protection. */
};

/* Returns a listening socket and its address, or -1. */
int port_open(const struct port_request *request, struct net_address_text *address,
              struct error *err);
