/* Runs one statement that a user wrote on ClickHouse, in read-only mode, and renders its result. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/source.h"

bool clickhouse_run_user_sql(struct clickhouse *client, const struct sql_request *request,
                             struct renderer *renderer, struct error *err);
