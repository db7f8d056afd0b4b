/* The source that is a ClickHouse database, to which collectors forward. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/profile/source.h"

struct source *clickhouse_source_create(const struct clickhouse_address *address,
                                        struct error *err);
