/* Serves /readyz. A collector responds from the warnings in its memory. `farstack serve` has a
 * child process try its database. Call these functions on the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"

struct readiness *readiness_create(const struct http_settings *settings); /* Borrows them. */
void readiness_destroy(struct readiness *readiness); /* Close the HTTP connections first. */

void readiness_serve(struct exchange *exchange);
