/* Forwards the store's samples to ClickHouse, on a thread of its own. */
#pragma once
#include "collector/clickhouse/address.h"
#include "collector/store/forwarding.h"

/* The strings are borrowed. */
struct forwarder_settings {
    struct clickhouse_address address; /* Forwarding is off if this has no URL. */
    const char *cluster;               /* May be NULL. */
    int64_t interval_ms;
    int64_t retention_s; /* How long ClickHouse keeps samples; 0 is for ever. */
};

extern const struct option_spec forwarder_options[];

bool forwarder_settings_read(struct forwarder_settings *settings, const struct options *options,
                             int64_t local_retention_s, struct error *err);

struct forwarder;

/* Starts forwarding. ClickHouse does not have to be reachable yet. Call this before
 * store_start_upkeep, or the store may delete old samples that have not been sent. */
struct forwarder *forwarder_create(const struct forwarder_settings *settings, struct store *store,
                                   const char *data_dir, struct error *err);
/* Returns when the request that is under way started, or 0 if none is. Any thread may call it. */
int64_t forwarder_request_started_ms(const struct forwarder *forwarder);
/* Spends up to five seconds on sending unsent rows, and stops the thread. Accepts NULL. */
void forwarder_destroy(struct forwarder *forwarder);
