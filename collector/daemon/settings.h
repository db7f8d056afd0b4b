/* The collector's settings, from its flags, environment and configuration file. */
#pragma once
#include "collector/binaries/finder.h"
#include "collector/clickhouse/forwarder.h"
#include "collector/net/guard.h"

struct collector_settings {
    /* Owns the strings below. After --help or --version, no other member is set. */
    struct options options;
    const char *data_dir;
    struct net_endpoint listen, http;
    int64_t resolution_s, binary_wait_ms, sql_timeout_ms, clock_wait_ms;
    uint64_t worker_count;
    struct finder_sources sources;
    struct store_policy policy;
    struct forwarder_settings forwarding;
    struct guard_settings guard;
    bool insecure;
    /* A private collector belongs to `farstack record` or `farstack import`. It opens no TCP port,
     * prints "ready" on stdout, and finishes its work and exits when stdin closes. */
    bool is_private;
};

bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
                              struct error *err);
void collector_settings_deinit(struct collector_settings *settings);
