/* Loads a profile from ClickHouse. Failures are recorded in the client. */
#pragma once
#include "collector/clickhouse/client/client.h"
#include "collector/profile/profile.h"

void clickhouse_load_profile(struct clickhouse *client, const struct profile_request *request,
                             struct profile *profile);
