/* What the collector's flags, environment and configuration file ask for. */
#pragma once
#include "collector/binaries/finder.h"
#include "collector/clickhouse/forwarder.h"
#include "collector/net/guard.h"
#include "collector/store/policy.h"
#include "shared/net/net.h"
#include "shared/options/options.h"

struct collector_settings {
    struct options options; /* Owns the strings. If it is answered, nothing else is set. */
    const char *data_dir;
    struct net_endpoint listen, http;
    int64_t resolution_s, binary_wait_ms, sql_timeout_ms;
    uint64_t worker_count;
    struct finder_sources sources;
    struct policy policy;
    struct forwarder_settings forwarding;
    struct guard_settings guard;
    bool insecure;
    /* Serves `farstack record`: opens no TCP port, says "ready" on stdout, and exits once stdin has
     * closed and all is stored and named. */
    bool is_private;
};

bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
                              struct error *err);
void collector_settings_deinit(struct collector_settings *settings);
