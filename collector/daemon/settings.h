/* The collector's settings, read from its flags, its environment and its configuration file. */
#pragma once
#include "collector/binaries/finder.h"
#include "collector/clickhouse/forwarder.h"
#include "collector/net/guard.h"
#include "collector/store/store.h"
#include "shared/net/net.h"
#include "shared/options/options.h"

struct collector_settings {
    /* Owns the strings below. If it has already handled --help or --version, no other field is
     * set. */
    struct options options;
    const char *data_dir;
    struct net_endpoint listen, http;
    int64_t resolution_s, binary_wait_ms, sql_timeout_ms;
    uint64_t worker_count;
    struct finder_sources sources;
    struct store_policy policy;
    struct forwarder_settings forwarding;
    struct guard_settings guard;
    bool insecure;
    /* The collector was started by `farstack record` or `farstack import`. It opens no TCP port,
     * prints "ready" on stdout, and exits once stdin has closed and all samples are stored and
     * named. */
    bool is_private;
};

bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
                              struct error *err);
void collector_settings_deinit(struct collector_settings *settings);
