/* Starts farstack-collector: creates and connects the stages, and runs the event loop until a
 * signal arrives. With --private it also stops after stdin closes, once every batch is stored,
 * every search for a binary has ended, and every sampled address has been symbolized, or as
 * soon as it cannot store. */
#include <event2/thread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/daemon/settings.h"
#include "collector/daemon/watchdog.h"
#include "collector/http/query_child.h"
#include "collector/http/server.h"
#include "collector/ingest/ingest.h"
#include "collector/naming/namer.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/net/service_manager.h"

enum {
    EXIT_DIRECTORY_TAKEN = 3, /* Tells `farstack record` to use the collector that is running. */
    EXIT_CANNOT_STORE = 4,    /* Tells it to stop, and not to start another collector. */
    FINISH_POLL_US = 10 * 1000,
    FINISH_TIMEOUT_MS = 15 * 60 * 1000,
};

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
    /* Other threads activate this event when they stop looking for a binary, so that the batches
     * that wait for the binary are unwound. */
    struct event *pending_ended;
    /* Guards `namer`, because the store's writer thread wakes the namer and outlives it. */
    pthread_mutex_t namer_lock;
    struct namer *namer;
    struct forwarder *forwarder;
    struct ingest *ingest;
    struct http_server *http;
    struct watchdog *watchdog;
    ARRAY(struct event *) events;
    int64_t finish_deadline_ms;
    _Atomic int exit_status; /* The store's writer thread may set it. */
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

/* A server waits for its database to recover, but a private collector has a user waiting for it. */
static void stop_on_failure(void *context)
{
    struct collector *collector = context;
    collector->exit_status = EXIT_CANNOT_STORE;
    event_base_loopexit(collector->base, NULL);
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
    watchdog_destroy(collector->watchdog);
    http_server_destroy(collector->http);
    ingest_destroy(collector->ingest);
    namer_destroy(swap_namer(collector, NULL));
    forwarder_destroy(collector->forwarder);
    catalog_stop_searches(collector->catalog);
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
    finder_reset_backoff(collector->finder);
    catalog_search_all(collector->catalog);
    log_info("searching again for what binaries lack");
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

static void cancel_search(void *context, const struct binary_id *id)
{
    const struct collector *collector = context;
    finder_cancel(collector->finder, id);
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
                                   .on_failure = settings->is_private ? stop_on_failure : NULL,
                                   .context = collector,
                                   .clock_wait_ms = settings->clock_wait_ms,
                                   .tracks_naming = settings->is_private};
    collector->store = store_create(&store, err);
    if (!collector->store)
        return false;
    struct catalog_listener listener = {search_for_binary, cancel_search, notify_pending_ended,
                                        collector};
    collector->catalog = catalog_create(collector->store, collector->files_dir,
                                        store_debuginfo_share(&settings->policy), listener, err);
    if (!collector->catalog)
        return false;
    if (settings->forwarding.address.url) {
        collector->forwarder =
            forwarder_create(&settings->forwarding, collector->store, settings->data_dir, err);
        if (!collector->forwarder)
            return false;
    } else { /* The result is ignored, because the store logs its own failures. */
        store_update_forwarding(collector->store, &(struct forwarding_update){FORWARDING_OFF}, err);
    }

    collector->intake = intake_create(collector->catalog, collector->files_dir);
    collector->pending_ended = event_new(collector->base, -1, 0, on_pending_ended, collector);
    collector->finder = finder_create(&settings->sources, collector->catalog, collector->intake);
    catalog_search_all(collector->catalog);
    /* The searches for binaries are saved before any client connects, or `farstack status --wait`
     * could see no pending work and return too early. */
    catalog_flush(collector->catalog);
    add_event(collector, SIGHUP, EV_SIGNAL | EV_PERSIST, on_hangup, NULL);

    struct store_upkeep upkeep = {settings->policy, catalog_release, collector->catalog};
    if (!settings->is_private) /* `farstack record` must not delete older samples. */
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
                                     .max_parked_bytes = store_parked_share(&settings->policy),
                                     .worker_count = settings->worker_count,
                                     .binary_wait_ms = settings->binary_wait_ms,
                                     .on_failure = settings->is_private ? stop_on_failure : NULL,
                                     .context = collector};
    collector->ingest = ingest_create(&ingest, err);
    if (!collector->ingest)
        return false;
    struct http_settings http = {.base = collector->base,
                                 .address = {settings->data_dir},
                                 .catalog = collector->catalog,
                                 .ingest = collector->ingest,
                                 .warnings = store_warnings(collector->store),
                                 .forwarded_store = collector->forwarder ? collector->store : NULL,
                                 .data_dir = settings->data_dir,
                                 .files_dir = collector->files_dir,
                                 .sql_timeout_ms = settings->sql_timeout_ms};
    collector->http = http_server_create(&http);
    if (settings->is_private)
        return true;
    collector->watchdog = watchdog_create(collector->base, collector->store, collector->forwarder,
                                          settings->data_dir, err);
    return collector->watchdog != NULL;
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
    service_manager_notify_ready();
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
    /* agent.sock comes last, because `farstack` takes it as the sign that both sockets are
     * ready. */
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
    /* In an inspector or query child process, one of these calls does the work and exits. */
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
    if (settings.is_private)  /* A private collector logs to the terminal from the background. */
        signal(SIGTTOU, SIG_IGN);
    file_raise_limit();
    SCOPED(collector) collector = {.settings = &settings, .namer_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!start(&collector, &err)) {
        if (err.errno_value == EINTR) { /* A signal has stopped the migration. */
            log_info("%s", err.text);
            return 0;
        }
        return settings.is_private && err.kind == ERROR_BUSY ? EXIT_DIRECTORY_TAKEN
                                                             : log_failure(&err);
    }
    event_base_dispatch(collector.base);
    return collector.exit_status;
}
