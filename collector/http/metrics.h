/* Serves the collector's counters in Prometheus's text format. No series is per host, and nothing
 * here queries the database, so a scrape costs the same for any fleet. */
#pragma once
#include "collector/http/exchange.h"

void metrics_serve(struct exchange *exchange);
