/* The routes that start, list and cancel boosts. docs/boost.md describes them. Only the event
 * loop's thread may call these functions. */
#pragma once
#include "collector/http/exchange.h"

#define BOOSTS_PATH "/api/v1/boosts"

struct boost_routes *boost_routes_create(const struct http_settings *settings);
/* Responds to the requests that still wait for agents, so call it before closing the ports. */
void boost_routes_destroy(struct boost_routes *routes);

void boost_routes_list(struct exchange *exchange);
/* These two respond once the agents have answered, or have had their time. */
void boost_routes_start(struct exchange *exchange);
void boost_routes_cancel(struct exchange *exchange);
