/* Serves the collector's counters in Prometheus's text format, on the event loop's thread. No
 * metric has a series for each host and none queries the database, so a scrape costs the same for a
 * fleet of any size. */
#pragma once
#include "collector/http/exchange.h"

void metrics_serve(struct exchange *exchange);
