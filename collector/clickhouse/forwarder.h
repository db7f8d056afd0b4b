/* Sends the store's samples on to ClickHouse, on a thread of its own. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/store/store.h"

/* Borrows its strings. */
struct forwarder_settings {
    struct clickhouse_address address; /* Without a URL nothing is forwarded. */
    const char *cluster;               /* May be NULL. */
    int64_t interval_ms;
    int64_t retention_s; /* 0 keeps everything. */
};

extern const struct option_spec forwarder_options[];

bool forwarder_settings_read(struct forwarder_settings *settings, const struct options *options,
                             int64_t local_retention_s, struct error *err);

struct forwarder;

/* Call before the store's upkeep starts, which spares what is unsent only from then on. ClickHouse
 * need not be up. */
struct forwarder *forwarder_create(const struct forwarder_settings *settings, struct store *store,
                                   const char *data_dir, struct error *err);
/* Takes a few seconds at most to send what is left. Accepts NULL. */
void forwarder_destroy(struct forwarder *forwarder);
