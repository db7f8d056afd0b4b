/* Results of ClickHouse as tables. Failures stick to the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/table/table.h"

/* Runs one statement that only reads. A table that has no columns gets those of the result, shown
 * under their names. settings may be NULL; see clickhouse_request. */
void fleet_table_select(struct clickhouse *client, const char *sql, const char *settings,
                        size_t limit, struct table *table);
