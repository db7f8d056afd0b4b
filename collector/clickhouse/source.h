/* Opens a ClickHouse database, which collectors forward to, as a source for reports. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/profile/source.h"

/* Fails if the server cannot be reached, or if the database has no farstack tables. */
struct source *clickhouse_source_create(const struct clickhouse_address *address,
                                        struct error *err);
