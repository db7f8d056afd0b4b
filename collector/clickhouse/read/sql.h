/* Runs a user's own query on ClickHouse, and lets it do nothing but read. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/source.h"

bool clickhouse_run_sql(struct clickhouse *client, const struct sql_request *request,
                        struct renderer *renderer, struct error *err);
