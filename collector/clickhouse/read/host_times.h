/* Reads from ClickHouse when each host was sampled, and under which labels. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/load.h"
#include "collector/profile/span_request.h"

/* Gives the load each host's first and last bucket with selected samples. `on_samples` is the SQL
 * condition on the event, the hosts and the time, and `on_series` is the one on everything else. */
void clickhouse_read_host_edges(struct clickhouse *client, struct profile_load *load,
                                const char *on_samples, const char *on_series);

/* Does the work of source_methods.spans, on a database that has the table of spans. */
void clickhouse_visit_spans(struct clickhouse *client, const struct span_request *request);
