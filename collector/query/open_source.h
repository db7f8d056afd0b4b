/* Opens the store that a query names, and loads profiles from it. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/profile/source.h"

/* Borrows its strings. */
struct source_address {
    const char *data_dir;
    struct clickhouse_address clickhouse; /* Used instead if it has a URL. */
};

struct source *source_create(const struct source_address *address, struct error *err);

/* Fills an empty profile, choosing the event if the filter does not. Finding no samples is not a
 * failure. */
bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err);
