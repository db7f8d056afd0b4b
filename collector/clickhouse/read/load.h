/* Fills a profile from ClickHouse. Failures stick to the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/profile.h"

void fleet_load(struct clickhouse *client, const struct profile_request *request,
                struct profile *profile);
