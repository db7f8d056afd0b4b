/* The source that is a ClickHouse database, to which collectors forward. */
#pragma once
#include "collector/query/source.h"

struct source *fleet_source_create(const struct clickhouse_address *address, struct error *err);
