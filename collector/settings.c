#include "collector/settings.h"

#include <sched.h>

#include "shared/wire.h"

enum {
    DEFAULT_HTTP_PORT = 7421,
    MAX_DEFAULT_WORKERS = 8
};

static const struct option_spec collector_options[] = {
    {"data", "DIR", "where the database and the binaries are kept"},
    {"listen", "HOST:PORT", "where agents connect (default: 127.0.0.1:7420)"},
    {"http", "HOST:PORT", "where HTTP is served (default: 127.0.0.1:7421)"},
    {"insecure", NULL, "allow addresses beyond loopback, open to anyone who can reach them"},
    {"resolution", "TIME", "the width of a time bucket, in whole seconds (default: 10s)"},
    {"binary-wait", "TIME", "how long to wait for a silent agent's binary (default: 60s)"},
    {"workers", "N", "threads that unwind (default: one a CPU, up to 8)"},
    {"log-level", "LEVEL", "debug, info (default), warning or error"},
    {"private"},
    {"ignore-environment"},
    {0},
};

static const struct options_syntax syntax = {
    .program = "farstack-collector",
    .usage = "--data DIR [OPTION]...",
    .summary = "Receives samples from agents, unwinds and names their stacks, and stores them in\n"
               "DIR/farstack.db.",
    .groups = {collector_options},
    .is_daemon = true,
};

static bool read_endpoint(const struct options *options, const char *name, unsigned default_port,
                          struct net_endpoint *endpoint, struct error *err)
{
    return net_endpoint_parse(endpoint, options_text(options, name, "127.0.0.1"), default_port,
                              err) ||
           options_blame(options, name, err);
}

static bool read_resolution(struct collector_settings *settings, struct error *err)
{
    int64_t resolution_ms = 10000;
    if (!options_duration(&settings->options, "resolution", &resolution_ms, err))
        return false;
    settings->resolution_s = resolution_ms / 1000;
    if (resolution_ms % 1000 == 0 && settings->resolution_s >= 1 && settings->resolution_s <= 86400)
        return true;
    error_set(err, ERROR_USAGE, "it must be a whole number of seconds, from 1s to 1d");
    return options_blame(&settings->options, "resolution", err);
}

static uint64_t default_worker_count(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        return MAX_DEFAULT_WORKERS;
    return (uint64_t)MIN(CPU_COUNT(&cpus), MAX_DEFAULT_WORKERS);
}

bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
                              struct error *err)
{
    struct options *options = &settings->options;
    if (!options_parse(options, &syntax, argc, argv, err))
        return false;
    if (options->answered)
        return true;
    if (options->operand_count > 0)
        return error_set(err, ERROR_USAGE, "unexpected '%s'; see 'farstack-collector --help'",
                         options->operands[0]);
    settings->data_dir = options_text(options, "data", "");
    if (!*settings->data_dir)
        return error_set(err, ERROR_USAGE, "say where to keep the data, with --data DIR");
    settings->insecure = options_flag(options, "insecure");
    settings->is_private = options_flag(options, "private");
    settings->binary_wait_ms = 60000;
    settings->worker_count = default_worker_count();
    return options_apply_log_level(options, err) &&
           read_endpoint(options, "listen", WIRE_DEFAULT_PORT, &settings->listen, err) &&
           read_endpoint(options, "http", DEFAULT_HTTP_PORT, &settings->http, err) &&
           read_resolution(settings, err) &&
           options_duration(options, "binary-wait", &settings->binary_wait_ms, err) &&
           options_count(options, "workers", 1, 256, &settings->worker_count, err);
}

void collector_settings_deinit(struct collector_settings *settings)
{
    options_deinit(&settings->options);
}
