/* Opens a source, which is either a data directory or ClickHouse, and loads profiles from it. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/profile/source.h"

/* Says where the samples are stored. It borrows its strings. */
struct source_address {
    const char *data_dir;
    struct clickhouse_address clickhouse; /* If this has a URL, data_dir is ignored. */
};

struct source *source_create(const struct source_address *address, struct error *err);

/* Fills an empty profile. If the filter names no event, this chooses cpu-clock, or else the event
 * with the most selected samples. Finding no samples is not a failure; the profile's why_empty then
 * gives the reason. */
bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err);
