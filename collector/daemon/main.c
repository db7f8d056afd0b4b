/* Starts farstack-collector: reads the settings, creates and connects the stages, and runs the
 * event loop until a signal arrives. A private collector also stops after stdin closes, once every
 * batch is stored, every source of binaries is tried, and every location is named. */
#include <errno.h>
#include <event2/thread.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/binaries/finder.h"
#include "collector/clickhouse/forwarder.h"
#include "collector/http/query_child.h"
#include "collector/http/server.h"
#include "collector/ingest/ingest.h"
#include "collector/naming/namer.h"
#include "collector/net/guard.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

#define DEFAULT_ROLLUPS "5m:1d,1h:7d"

enum {
    MAX_DEFAULT_WORKERS = 8,
    MAX_SERVERS = 16,
    MINUTE_MS = 60 * 1000,
    EXIT_DIRECTORY_TAKEN = 3, /* Tells `farstack record` to use the collector that is running. */
    FINISH_POLL_US = 10 * 1000,
    FINISH_TIMEOUT_MS = 15 * MINUTE_MS,
};

struct collector_settings {
    struct options options; /* Owns the strings. After --help or --version, nothing else is set. */
    const char *data_dir;
    struct net_endpoint listen, http;
    int64_t resolution_s, binary_wait_ms, sql_timeout_ms;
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
    {"retention", "TIME", "drop samples older than this (default: 30d; none)"},
    {"max-size", "SIZE", "drop the oldest data to keep DIR within this (default: none)"},
    {"binary-wait", "TIME", "how long to wait for a silent agent's binary (default: 60s)"},
    {"debug-dir", "DIR", "look for binaries and debug files here too", .repeats = true},
    {"debuginfod", "URL", "ask this server for them, as well as $DEBUGINFOD_URLS", .repeats = true},
    {"debuginfod-timeout", "TIME", "how long a server may take to start sending (default: 10s)"},
    {"debuginfod-max-size", "SIZE", "the largest file to download (default: 4G)"},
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

/* Reads --rollup, --retention and --max-size. */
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
    const char *retention = options_text(options, "retention", "30d");
    if (strcasecmp(retention, "none") != 0 && !parse_seconds(retention, &policy->retention_s, err))
        return options_blame(options, "retention", err);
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

/* Other tools read DEBUGINFOD_URLS too, so a bad entry only gets a warning, a bare host name means
 * HTTP as it does there, and their policies, such as ima:enforcing, are skipped. */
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

static bool collector_settings_parse(struct collector_settings *settings, int argc, char **argv,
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
    settings->worker_count = MAX_DEFAULT_WORKERS;
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0)
        settings->worker_count = MIN(CPU_COUNT(&cpus), MAX_DEFAULT_WORKERS);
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
           tls_files_from_options(tls, options, "tls-client-ca", err) &&
           (tls->cert || !tls->ca ||
            error_set(err, ERROR_USAGE, "--tls-client-ca needs --tls-cert and --tls-key")) &&
           read_peers(&settings->sources.peers, options, err) &&
           options_duration(options, "sql-timeout", &settings->sql_timeout_ms, err) &&
           require(settings->sql_timeout_ms > 0 && settings->sql_timeout_ms <= 5 * MINUTE_MS,
                   options, "sql-timeout", "from 1ms to 5m", err) &&
           read_policy(&settings->policy, options, settings->resolution_s, err) &&
           forwarder_settings_read(&settings->forwarding, options, settings->policy.retention_s,
                                   err) &&
           options_duration(options, "binary-wait", &settings->binary_wait_ms, err) &&
           options_count(options, "workers", 1, 256, &settings->worker_count, err);
}

static void collector_settings_deinit(struct collector_settings *settings)
{
    ARRAY_EACH (url, settings->sources.urls)
        free(*url);
    ARRAY_FREE(settings->sources.urls);
    ARRAY_FREE(settings->sources.dirs);
    options_deinit(&settings->options);
}

struct collector {
    const struct collector_settings *settings;
    char *files_dir, *parking_dir;
    ARRAY(char *) socket_paths;
    struct event_base *base;
    struct guard guard;
    struct store *store;
    struct catalog *catalog;
    struct intake *intake;
    struct finder *finder;
    struct event *pending_ended; /* Other threads activate it to have parked batches checked. */
    pthread_mutex_t namer_lock;  /* The store's writer thread wakes the namer, and outlives it. */
    struct namer *namer;
    struct forwarder *forwarder;
    struct ingest *ingest;
    struct http_server *http;
    ARRAY(struct event *) events;
    int64_t finish_deadline_ms;
    int exit_status;
};

static struct namer *swap_namer(struct collector *collector, struct namer *namer)
{
    HOLD_LOCK(&collector->namer_lock);
    struct namer *previous = collector->namer;
    collector->namer = namer;
    return previous;
}

static void wake_namer(void *context)
{
    struct collector *collector = context;
    HOLD_LOCK(&collector->namer_lock);
    if (collector->namer)
        namer_wake(collector->namer);
}

static void collector_deinit(struct collector *collector)
{
    ARRAY_EACH (path, collector->socket_paths) {
        unlink(*path);
        free(*path);
    }
    ARRAY_FREE(collector->socket_paths);
    ARRAY_EACH (event, collector->events)
        event_free(*event);
    ARRAY_FREE(collector->events);
    http_server_destroy(collector->http);
    ingest_destroy(collector->ingest);
    namer_destroy(swap_namer(collector, NULL));
    forwarder_destroy(collector->forwarder);
    finder_destroy(collector->finder);
    intake_destroy(collector->intake);
    if (collector->pending_ended)
        event_free(collector->pending_ended);
    store_destroy(collector->store);
    catalog_destroy(collector->catalog);
    if (collector->base)
        event_base_free(collector->base);
    guard_deinit(&collector->guard);
    free(collector->files_dir);
    free(collector->parking_dir);
}

static void add_event(struct collector *collector, int fd, short what, event_callback_fn callback,
                      const struct timeval *interval)
{
    struct event *event = event_new(collector->base, fd, what, callback, collector);
    ARRAY_PUSH(collector->events, event);
    event_add(event, interval);
}

static void on_stop_signal(int number, short what, void *context)
{
    (void)what;
    struct collector *collector = context;
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    event_base_loopbreak(collector->base);
}

static void on_hangup(int number, short what, void *context)
{
    (void)number, (void)what;
    struct collector *collector = context;
    guard_reload(&collector->guard);
    ingest_reauthorize_agents(collector->ingest);
    log_info("searching again for what binaries lack");
    finder_reset_backoff(collector->finder);
    catalog_search_all(collector->catalog);
}

static void on_pending_ended(int fd, short what, void *context)
{
    (void)fd, (void)what;
    const struct collector *collector = context;
    ingest_release_parked_soon(collector->ingest);
}

static void notify_pending_ended(void *context)
{
    const struct collector *collector = context;
    event_active(collector->pending_ended, EV_TIMEOUT, 0);
}

static void search_for_binary(void *context, const struct binary_id *id, uint64_t round,
                              bool include_servers)
{
    const struct collector *collector = context;
    finder_search(collector->finder, id, round, include_servers);
}

/* Runs repeatedly once stdin has closed, and stops the loop when no work is left. */
static void on_finish_poll(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct collector *collector = context;
    if (!ingest_finish(collector->ingest) || http_server_is_busy(collector->http))
        return;
    namer_hurry(collector->namer);
    if (!collector->finish_deadline_ms)
        collector->finish_deadline_ms = clock_monotonic_ms() + FINISH_TIMEOUT_MS;
    if (store_progress(collector->store).is_naming) {
        if (clock_monotonic_ms() < collector->finish_deadline_ms)
            return;
        log_error("some frames are not named yet; the next run goes on");
        collector->exit_status = 1;
    }
    event_base_loopbreak(collector->base);
}

static void on_stdin_closed(int fd, short what, void *context)
{
    (void)fd, (void)what;
    add_event(context, -1, EV_PERSIST, on_finish_poll, &(struct timeval){0, FINISH_POLL_US});
}

static bool start_stages(struct collector *collector, struct error *err)
{
    const struct collector_settings *settings = collector->settings;
    collector->files_dir = string_format("%s/debuginfo", settings->data_dir);
    collector->parking_dir = string_format("%s/parked", settings->data_dir);
    if (evthread_use_pthreads() == 0)
        collector->base = event_base_new();
    if (!collector->base)
        return error_errno(err, "starting the event loop");
    add_event(collector, SIGINT, EV_SIGNAL | EV_PERSIST, on_stop_signal, NULL);
    add_event(collector, SIGTERM, EV_SIGNAL | EV_PERSIST, on_stop_signal, NULL);

    struct store_settings store = {.data_dir = settings->data_dir,
                                   .resolution_s = settings->resolution_s,
                                   .on_unnamed = wake_namer,
                                   .context = collector,
                                   .tracks_naming = settings->is_private};
    collector->store = store_create(&store, err);
    if (!collector->store)
        return false;
    struct catalog_listener listener = {search_for_binary, notify_pending_ended, collector};
    collector->catalog = catalog_create(collector->store, collector->files_dir, listener, err);
    if (!collector->catalog)
        return false;
    if (settings->forwarding.address.url) {
        collector->forwarder =
            forwarder_create(&settings->forwarding, collector->store, settings->data_dir, err);
        if (!collector->forwarder)
            return false;
    } else { /* The store logs a failure itself. */
        store_update_forwarding(collector->store, &(struct forwarding_update){FORWARDING_OFF}, err);
    }

    collector->intake = intake_create(collector->catalog, collector->files_dir);
    collector->pending_ended = event_new(collector->base, -1, 0, on_pending_ended, collector);
    collector->finder = finder_create(&settings->sources, collector->catalog, collector->intake);
    catalog_search_all(collector->catalog);
    catalog_flush(collector->catalog); /* No client may see an empty list of searches too early. */
    add_event(collector, SIGHUP, EV_SIGNAL | EV_PERSIST, on_hangup, NULL);

    struct store_upkeep upkeep = {settings->policy, catalog_release, collector->catalog};
    if (!settings->is_private) /* Recording into a directory must not delete its older samples. */
        store_start_upkeep(collector->store, &upkeep);
    swap_namer(collector, namer_create(collector->store, collector->files_dir,
                                       catalog_find_companion, collector->catalog));
    wake_namer(collector);
    struct ingest_settings ingest = {.base = collector->base,
                                     .store = collector->store,
                                     .catalog = collector->catalog,
                                     .intake = collector->intake,
                                     .files_dir = collector->files_dir,
                                     .parking_dir = collector->parking_dir,
                                     .worker_count = settings->worker_count,
                                     .binary_wait_ms = settings->binary_wait_ms};
    collector->ingest = ingest_create(&ingest, err);
    if (!collector->ingest)
        return false;
    struct http_settings http = {.base = collector->base,
                                 .address = {settings->data_dir},
                                 .catalog = collector->catalog,
                                 .ingest = collector->ingest,
                                 .forwarded_store = collector->forwarder ? collector->store : NULL,
                                 .data_dir = settings->data_dir,
                                 .files_dir = collector->files_dir,
                                 .sql_timeout_ms = settings->sql_timeout_ms};
    collector->http = http_server_create(&http);
    return true;
}

/* Listens on a Unix socket in the data directory that only the collector's user can connect to. */
static int open_local_socket(struct collector *collector, const char *name, struct error *err)
{
    char *path = string_format("%s/%s", collector->settings->data_dir, name);
    ARRAY_PUSH(collector->socket_paths, path);
    AUTO_CLOSE fd = net_listen(&(struct net_endpoint){.path = path}, err);
    if (fd < 0 || chmod(path, 0600) == 0)
        return file_take(&fd);
    error_errno(err, "protecting %s", path);
    return -1;
}

static int open_port(const struct collector_settings *settings, const struct net_endpoint *endpoint,
                     const char *option, struct net_address_text *text, struct error *err)
{
    struct port_request request = {endpoint, &settings->guard, endpoint == &settings->listen,
                                   settings->insecure};
    int fd = port_open(&request, text, err);
    if (fd < 0)
        options_blame(&settings->options, option, err);
    return fd;
}

static bool serve_network(struct collector *collector, struct error *err)
{
    const struct collector_settings *settings = collector->settings;
    struct net_address_text agents, http;
    int fd = open_port(settings, &settings->listen, "listen", &agents, err);
    if (fd < 0)
        return false;
    ingest_listen(collector->ingest, fd, &collector->guard);
    fd = open_port(settings, &settings->http, "http", &http, err);
    if (fd < 0)
        return false;
    http_server_listen(collector->http, fd, &collector->guard);
    log_info("listening for agents on %s, HTTP on %s", agents.text, http.text);
    return true;
}

static bool start(struct collector *collector, struct error *err)
{
    if (!guard_init(&collector->guard, &collector->settings->guard, err) ||
        !start_stages(collector, err))
        return false;
    int fd = open_local_socket(collector, "http.sock", err);
    if (fd < 0)
        return false;
    http_server_listen(collector->http, fd, NULL);
    /* `farstack` takes agent.sock as the sign that both sockets are ready. */
    fd = open_local_socket(collector, "agent.sock", err);
    if (fd < 0)
        return false;
    ingest_listen(collector->ingest, fd, NULL);
    if (!collector->settings->is_private)
        return serve_network(collector, err);
    add_event(collector, STDIN_FILENO, EV_READ, on_stdin_closed, NULL);
    puts("ready");
    fflush(stdout);
    return true;
}

int main(int argc, char **argv)
{
    log_init("farstack-collector");
    /* Child processes run this same program, and do not return from these two calls. */
    inspector_main(argc, argv);
    query_child_main(argc, argv);
    struct error err;
    SCOPED(collector_settings) settings = {0};
    if (!collector_settings_parse(&settings, argc, argv, &err))
        return log_failure(&err);
    if (settings.options.printed_help)
        return 0;

    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* A file size limit then fails the write, as a full disk does. */
    if (settings.is_private)  /* It logs from outside the terminal's foreground process group. */
        signal(SIGTTOU, SIG_IGN);
    file_raise_limit();
    SCOPED(collector) collector = {.settings = &settings, .namer_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!start(&collector, &err))
        return settings.is_private && err.kind == ERROR_BUSY ? EXIT_DIRECTORY_TAKEN
                                                             : log_failure(&err);
    event_base_dispatch(collector.base);
    return collector.exit_status;
}
