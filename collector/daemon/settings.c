#include "collector/daemon/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/binaries/source_search.h"
#include "shared/base/log.h"
#include "shared/base/resources.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

#define DEFAULT_ROLLUPS "5m:1d,1h:7d"
#define EXAMPLE_THINNINGS "10:1d,100:3d"

enum {
    MAX_DEFAULT_WORKERS = 8,
    MAX_SERVERS = 16,
    MAX_THINNING_FACTOR = 1000000,
    MINUTE_MS = 60 * 1000,
};

static const struct option_spec collector_options[] = {
    {"data", "DIR", "where the database and the binaries are kept"},
    {"listen", "HOST:PORT", "where agents connect (default: 127.0.0.1:7420)"},
    {"http", "HOST:PORT", "where HTTP is served (default: 127.0.0.1:7421)"},
    {"tls-cert", "FILE", "speak TLS on both ports, with this certificate chain"},
    {"tls-key", "FILE", "its private key"},
    {"tls-client-ca", "FILE", "agents need a certificate from this CA for their host name"},
    {"tokens", "FILE", "clients need one of these tokens; each line is NAME ROLE TOKEN"},
    {"insecure", NULL, "allow addresses beyond loopback without TLS and authentication"},
    {"resolution", "TIME", "the width of a time bucket, in whole seconds (default: 10s)"},
    {"rollup", "WIDTH:AGE,...", "merge old buckets into wider ones (default: 5m:1d,1h:7d; none)"},
    {"thin", "FACTOR:AGE,...", "keep about one row in FACTOR of older samples (default: none)"},
    {"retention", "TIME", "drop samples older than this (default: 30d; none)"},
    {"max-size", "SIZE", "keep DIR within this; binaries get 30% of it (default: none)"},
    {"clock-wait", "TIME", "the longest to distrust a jump of the clock (default: 1d)"},
    {"binary-wait", "TIME", "how long to wait for a silent agent's binary (default: 60s)"},
    {"debug-dir", "DIR", "look for binaries and debug files here too", .repeats = true},
    {"debuginfod", "URL", "ask this server for them, as well as $DEBUGINFOD_URLS", .repeats = true},
    {"debuginfod-timeout", "TIME", "how long a server may take to start sending (default: 10s)"},
    {"debuginfod-max-size", "SIZE", "the largest file to download (default: 4G)"},
    {"source-dir", "DIR", "show readers the source files under this directory", .repeats = true},
    {"peers", "URL", "share files with the collectors at each address of this name"},
    {"peers-token-file", "FILE", "holds a token with the role read for them"},
    {"peers-ca", "FILE", "the CA of their certificates (default: the system's)"},
    {"sql-timeout", "TIME", "how long a query over HTTP may run (default: 30s)"},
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
    .groups = {collector_options, forwarder_options, clickhouse_access_options},
    .is_daemon = true,
};

static bool read_endpoint(const struct options *options, const char *name, unsigned port,
                          struct net_endpoint *endpoint, struct error *err)
{
    const char *text = options_text(options, name, "127.0.0.1");
    return net_endpoint_parse(endpoint, text, port, err) || options_blame(options, name, err);
}

/* Returns is_valid. If that is false, it fills err with the rule that the option's value breaks. */
static bool require(bool is_valid, const struct options *options, const char *name,
                    const char *rule, struct error *err)
{
    return is_valid || error_set(err, ERROR_USAGE, "it must be %s", rule) ||
           options_blame(options, name, err);
}

static bool parse_seconds(const char *text, int64_t *seconds, struct error *err)
{
    int64_t duration_ms;
    if (!units_parse_duration(text, &duration_ms, err))
        return false;
    *seconds = duration_ms / 1000;
    return (*seconds > 0 && duration_ms % 1000 == 0) ||
           error_set(err, ERROR_USAGE, "'%s' must be a whole number of seconds, 1s or more", text);
}

static bool add_rollup(struct store_policy *policy, char *text, int64_t resolution_s,
                       struct error *err)
{
    char *colon = strchr(text, ':');
    if (!colon)
        return error_set(err, ERROR_USAGE, "'%s' is not WIDTH:AGE; write as in %s, or none", text,
                         DEFAULT_ROLLUPS);
    if (policy->rollup_count == STORE_MAX_ROLLUPS)
        return error_set(err, ERROR_USAGE, "give at most %d rollups", STORE_MAX_ROLLUPS);
    *colon = '\0';
    struct store_rollup *rollup = &policy->rollups[policy->rollup_count++];
    if (!parse_seconds(text_trim(text), &rollup->width_s, err) ||
        !parse_seconds(text_trim(colon + 1), &rollup->age_s, err))
        return false;

    const struct store_rollup *previous = rollup > policy->rollups ? rollup - 1 : NULL;
    if (previous && (rollup->width_s <= previous->width_s || rollup->age_s <= previous->age_s))
        return error_set(err, ERROR_USAGE,
                         "each rollup must be wider and older than the one before, as in %s",
                         DEFAULT_ROLLUPS);
    int64_t unit_s = previous ? previous->width_s : resolution_s;
    return rollup->width_s % unit_s == 0 ||
           error_set(err, ERROR_USAGE, "the width %s must be a multiple of %s, %" PRId64 "s",
                     text_trim(text), previous ? "the one before" : "--resolution", unit_s);
}

static bool add_thinning(struct store_policy *policy, char *text, struct error *err)
{
    char *colon = strchr(text, ':');
    if (!colon)
        return error_set(err, ERROR_USAGE, "'%s' is not FACTOR:AGE; write as in %s, or none", text,
                         EXAMPLE_THINNINGS);
    if (policy->thinning_count == STORE_MAX_THINNINGS)
        return error_set(err, ERROR_USAGE, "give at most %d steps", STORE_MAX_THINNINGS);
    *colon = '\0';
    char *factor = text_trim(text), *end;
    struct store_thinning *step = &policy->thinnings[policy->thinning_count++];
    step->factor = strtoll(factor, &end, 10);
    if (*end || step->factor < 2 || step->factor > MAX_THINNING_FACTOR)
        return error_set(err, ERROR_USAGE,
                         "the factor '%s' must be a whole number from 2 to %d, as in %s", factor,
                         MAX_THINNING_FACTOR, EXAMPLE_THINNINGS);
    if (!parse_seconds(text_trim(colon + 1), &step->age_s, err))
        return false;
    return step == policy->thinnings ||
           (step->factor > step[-1].factor && step->age_s > step[-1].age_s) ||
           error_set(err, ERROR_USAGE,
                     "each step must have a larger factor and age than the one before, as in %s",
                     EXAMPLE_THINNINGS);
}

/* Reads --rollup, --thin, --retention and --max-size. */
static bool read_policy(struct store_policy *policy, const struct options *options,
                        int64_t resolution_s, struct error *err)
{
    /* The default rollups must work with any resolution, so their widths are not checked against
     * it. A bucket that is already wider than a rollup is left alone. */
    const char *given = options_text(options, "rollup", NULL);
    AUTO_FREE char *list = string_copy(given ?: DEFAULT_ROLLUPS);
    for (char *rest = strcasecmp(list, "none") == 0 ? NULL : list; rest;)
        if (!add_rollup(policy, strsep(&rest, ","), given ? resolution_s : 1, err))
            return options_blame(options, "rollup", err);
    AUTO_FREE char *steps = string_copy(options_text(options, "thin", "none"));
    for (char *rest = strcasecmp(steps, "none") == 0 ? NULL : steps; rest;)
        if (!add_thinning(policy, strsep(&rest, ","), err))
            return options_blame(options, "thin", err);
    const char *retention = options_text(options, "retention", "30d");
    if (strcasecmp(retention, "none") != 0 && !parse_seconds(retention, &policy->retention_s, err))
        return options_blame(options, "retention", err);
    for (size_t i = 0; i < policy->thinning_count; i++)
        if (policy->retention_s && policy->thinnings[i].age_s >= policy->retention_s)
            log_warning("--thin: the step with the factor %" PRId64 " has no effect, because its "
                        "age is not below --retention %s; lower the age or raise the retention",
                        policy->thinnings[i].factor, retention);
    if (strcasecmp(options_text(options, "max-size", "none"), "none") == 0)
        return true;
    return options_size(options, "max-size", &policy->max_bytes, err) &&
           require(policy->max_bytes >= MIB && policy->max_bytes <= INT64_MAX, options, "max-size",
                   "a size of 1M or more, or none", err);
}

/* A directory that does not exist only gets a warning, because it may be mounted or built later. */
static bool read_debug_dirs(struct collector_settings *settings, struct error *err)
{
    for (const struct option_value *dir = NULL;
         (dir = options_next(&settings->options, "debug-dir", dir));) {
        struct stat status;
        if (stat(dir->text, &status) != 0)
            log_warning("--debug-dir %s: %s; it will be searched once that changes", dir->text,
                        strerror(errno));
        else if (!S_ISDIR(status.st_mode))
            return error_set(err, ERROR_USAGE,
                             "--debug-dir: %s is not a directory; 'farstack debuginfo add' takes "
                             "single files",
                             dir->text);
        ARRAY_PUSH(settings->sources.dirs, dir->text);
    }
    return true;
}

static bool add_server(struct finder_sources *sources, const char *url, struct error *err)
{
    static const char *const schemes[] = {"http://", "https://", "file://"};
    const char *rest = NULL;
    for (size_t i = 0; i < COUNT_OF(schemes) && !rest; i++)
        rest = text_after(url, schemes[i]);
    if (!rest || !*rest || url[strcspn(url, " \t\n")])
        return error_set(err, ERROR_USAGE, "'%s' is not a URL such as http://HOST:8002", url);
    size_t length = strlen(url);
    while (url + length > rest + 1 && url[length - 1] == '/')
        length--;
    AUTO_FREE char *trimmed = string_copy_n(url, length);
    ARRAY_EACH (known, sources->urls)
        if (strcmp(*known, trimmed) == 0)
            return true;
    if (sources->urls.count == MAX_SERVERS)
        return error_set(err, ERROR_USAGE, "at most %d servers can be used", MAX_SERVERS);
    ARRAY_PUSH(sources->urls, TAKE(trimmed));
    return true;
}

/* Adds the servers in DEBUGINFOD_URLS. Other tools read that variable too, so a bad entry only gets
 * a warning, a bare host name means HTTP, and policy words such as ima:enforcing are skipped. */
static void add_servers_of_environment(struct finder_sources *sources)
{
    AUTO_FREE char *list = string_copy(getenv("DEBUGINFOD_URLS") ?: "");
    for (char *word, *rest = list; (word = strtok_r(rest, " \t\n", &rest));) {
        AUTO_FREE char *url = string_format("%s%s", strstr(word, "://") ? "" : "http://", word);
        struct error err;
        if (!text_starts_with(word, "ima:") && !add_server(sources, url, &err))
            log_warning("DEBUGINFOD_URLS: %s", err.text);
    }
}

static bool read_servers(struct collector_settings *settings, struct error *err)
{
    const struct options *options = &settings->options;
    struct finder_sources *sources = &settings->sources;
    for (const struct option_value *url = NULL; (url = options_next(options, "debuginfod", url));)
        if (!add_server(sources, url->text, err))
            return options_blame(options, "debuginfod", err);
    add_servers_of_environment(sources);
    source_search_use_servers(sources->urls.items, sources->urls.count);

    sources->timeout_ms = 10000;
    sources->max_bytes = 4 * GIB;
    return options_duration(options, "debuginfod-timeout", &sources->timeout_ms, err) &&
           options_size(options, "debuginfod-max-size", &sources->max_bytes, err) &&
           require(sources->timeout_ms >= 1000 && sources->timeout_ms <= 60 * MINUTE_MS, options,
                   "debuginfod-timeout", "from 1s to 1h", err) &&
           require(sources->max_bytes >= 64 * KIB && sources->max_bytes <= 1024 * GIB, options,
                   "debuginfod-max-size", "from 64K to 1024G", err);
}

static bool read_peers(struct peer_access *peers, const struct options *options, struct error *err)
{
    peers->url = options_text(options, "peers", NULL);
    peers->token_path = options_text(options, "peers-token-file", NULL);
    peers->ca_path = options_text(options, "peers-ca", NULL);
    if (!peers->url)
        return (!peers->token_path && !peers->ca_path) ||
               error_set(err, ERROR_USAGE, "--peers-token-file and --peers-ca need --peers URL");

    const char *secure = text_after(peers->url, "https://");
    const char *rest = secure ?: text_after(peers->url, "http://");
    AUTO_FREE char *host =
        rest ? string_copy_n(rest, strlen(rest) - text_ends_with(rest, "/")) : NULL;
    if (!host || strchr(host, '@') ||
        !net_endpoint_parse(&peers->endpoint, host, secure ? 443 : 80, err) ||
        !*peers->endpoint.host)
        return error_set(err, ERROR_USAGE, "--peers takes a URL such as https://NAME:7421");
    if (peers->ca_path && !secure)
        return error_set(err, ERROR_USAGE, "--peers-ca needs an https:// URL in --peers");
    if (peers->ca_path && euidaccess(peers->ca_path, R_OK) != 0)
        return error_errno(err, "--peers-ca: reading %s", peers->ca_path);
    AUTO_FREE char *token = peers->token_path ? token_file_read(peers->token_path, err) : NULL;
    return token || !peers->token_path || error_wrap(err, "--peers-token-file");
}

bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
                              struct error *err)
{
    struct options *options = &settings->options;
    if (!options_parse(options, &syntax, argc, argv, err))
        return false;
    if (options->printed_help)
        return true;
    if (options->operand_count > 0)
        return error_set(err, ERROR_USAGE, "unexpected '%s'; see 'farstack-collector --help'",
                         options->operands[0]);
    settings->data_dir = options_text(options, "data", "");
    if (!*settings->data_dir)
        return error_set(err, ERROR_USAGE, "say where to keep the data, with --data DIR");
    settings->guard.tokens_path = options_text(options, "tokens", NULL);
    settings->insecure = options_flag(options, "insecure");
    settings->is_private = options_flag(options, "private");
    settings->binary_wait_ms = 60000;
    settings->sql_timeout_ms = 30000;
    settings->clock_wait_ms = (int64_t)24 * 60 * MINUTE_MS;
    unsigned cpu_count = resources_cpu_count("");
    settings->worker_count = MIN(cpu_count, MAX_DEFAULT_WORKERS);
    int64_t resolution_ms = 10000;
    bool ok =
        options_apply_log_level(options, err) &&
        read_endpoint(options, "listen", WIRE_DEFAULT_PORT, &settings->listen, err) &&
        read_endpoint(options, "http", DEFAULT_HTTP_PORT, &settings->http, err) &&
        options_duration(options, "resolution", &resolution_ms, err) &&
        require(resolution_ms % 1000 == 0 && resolution_ms > 0 && resolution_ms / 1000 <= 86400,
                options, "resolution", "a whole number of seconds, from 1s to 1d", err);
    settings->resolution_s = resolution_ms / 1000;
    struct tls_files *tls = &settings->guard.tls;
    return ok && read_debug_dirs(settings, err) && read_servers(settings, err) &&
           source_search_use_dirs(options, err) &&
           tls_files_from_options(tls, options, "tls-client-ca", err) &&
           (tls->cert || !tls->ca ||
            error_set(err, ERROR_USAGE, "--tls-client-ca needs --tls-cert and --tls-key")) &&
           read_peers(&settings->sources.peers, options, err) &&
           options_duration(options, "clock-wait", &settings->clock_wait_ms, err) &&
           options_duration(options, "sql-timeout", &settings->sql_timeout_ms, err) &&
           require(settings->sql_timeout_ms > 0 && settings->sql_timeout_ms <= 5 * MINUTE_MS,
                   options, "sql-timeout", "from 1ms to 5m", err) &&
           read_policy(&settings->policy, options, settings->resolution_s, err) &&
           forwarder_settings_read(&settings->forwarding, options, settings->policy.retention_s,
                                   err) &&
           options_duration(options, "binary-wait", &settings->binary_wait_ms, err) &&
           options_count(options, "workers", 1, 256, &settings->worker_count, err);
}

void collector_settings_deinit(struct collector_settings *settings)
{
    ARRAY_EACH (url, settings->sources.urls)
        free(*url);
    ARRAY_FREE(settings->sources.urls);
    ARRAY_FREE(settings->sources.dirs);
    options_deinit(&settings->options);
}
