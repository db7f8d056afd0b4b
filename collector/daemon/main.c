/* farstack-collector: puts the stages together and runs the event loop. */
#include <event2/thread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/binaries/download.h"
#include "collector/daemon/settings.h"
#include "collector/http/query_child.h"
#include "collector/http/server.h"
#include "collector/ingest/ingest.h"
#include "collector/naming/namer.h"
#include "collector/net/port.h"
#include "collector/store/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    EXIT_DIRECTORY_TAKEN = 3, /* Tells `farstack record` to use the collector that has it. */
    FINISH_POLL_MS = 10,
    FINISH_TIMEOUT_MS = 15 * 60 * 1000,
};

struct collector {
    const struct collector_settings *settings;
    char *files_dir, *parking_dir, *download_dir;
    ARRAY(char *) socket_paths;
    struct event_base *base;
    struct guard guard;
    struct store *store;
    struct catalog *catalog;
    struct intake *intake;
    struct finder *finder;
    struct event *settled;      /* Other threads raise it. */
    pthread_mutex_t namer_lock; /* The writer's thread starts before the namer and outlives it. */
    struct namer *namer;
    struct forwarder *forwarder;
    struct ingest *ingest;
    struct http_server *http;
    ARRAY(struct event *) events;
    sqlite3 *reader;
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

static void on_unnamed(void *context)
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
    if (collector->settled)
        event_free(collector->settled);
    sqlite3_close(collector->reader);
    store_destroy(collector->store);
    catalog_destroy(collector->catalog);
    if (collector->base)
        event_base_free(collector->base);
    guard_deinit(&collector->guard);
    free(collector->files_dir);
    free(collector->parking_dir);
    free(collector->download_dir);
}

static void watch(struct collector *collector, int fd, short what, event_callback_fn callback,
                  const struct timeval *interval)
{
    event_add(
        ARRAY_PUSH(collector->events, event_new(collector->base, fd, what, callback, collector)),
        interval);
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
    ingest_review_agents(collector->ingest);
    log_info("searching again for what binaries lack");
    finder_forgive(collector->finder);
    catalog_seek_all(collector->catalog);
}

static void on_settled(int fd, short what, void *context)
{
    (void)fd, (void)what;
    const struct collector *collector = context;
    ingest_review_parked(collector->ingest);
}

static void raise_settled(void *context)
{
    const struct collector *collector = context;
    event_active(collector->settled, EV_TIMEOUT, 0);
}

static void seek(void *context, const struct binary_id *id, uint64_t round, bool servers_too)
{
    const struct collector *collector = context;
    finder_seek(collector->finder, id, round, servers_too);
}

static void on_finish_poll(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct collector *collector = context;
    if (!ingest_finish(collector->ingest) || http_server_is_busy(collector->http))
        return;
    namer_hurry(collector->namer);
    if (!collector->finish_deadline_ms)
        collector->finish_deadline_ms = clock_monotonic_ms() + FINISH_TIMEOUT_MS;
    struct pending_work pending;
    struct error err;
    bool ok = database_pending(collector->reader, &pending, &err);
    if (ok && pending.unnamed_binaries + pending.sought_binaries > 0) {
        if (clock_monotonic_ms() < collector->finish_deadline_ms)
            return;
        ok = error_set(&err, ERROR_TIMEOUT, "some frames are not named yet; the next run goes on");
    }
    collector->exit_status = ok ? 0 : log_failure(&err);
    event_base_loopbreak(collector->base);
}

static void on_stdin_closed(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct timeval interval = clock_timeval(FINISH_POLL_MS);
    watch(context, -1, EV_PERSIST, on_finish_poll, &interval);
}

/* The store shows the first searches before anybody can ask whether work is pending. */
static void start_finding(struct collector *collector)
{
    collector->download_dir = string_format("%s/.downloads", collector->files_dir);
    collector->intake = intake_create(collector->catalog, collector->files_dir);
    collector->settled = event_new(collector->base, -1, 0, on_settled, collector);
    collector->finder = finder_create(&collector->settings->sources, collector->catalog,
                                      collector->intake, collector->download_dir);
    catalog_set_listener(collector->catalog,
                         &(struct catalog_listener){seek, raise_settled, collector});
    catalog_seek_all(collector->catalog);
    catalog_flush(collector->catalog);
    watch(collector, SIGHUP, EV_SIGNAL | EV_PERSIST, on_hangup, NULL);
}

static bool start_forwarding(struct collector *collector, struct error *err)
{
    const struct collector_settings *settings = collector->settings;
    if (settings->forwarding.address.url)
        return (collector->forwarder = forwarder_create(&settings->forwarding, collector->store,
                                                        settings->data_dir, err));
    struct forwarding_step off = {FORWARDING_OFF};
    store_run(collector->store, &(struct store_job){STORE_JOB_FORWARDING, .forwarding = &off});
    return true;
}

static bool start_stages(struct collector *collector, struct error *err)
{
    const struct collector_settings *settings = collector->settings;
    collector->files_dir = string_format("%s/debuginfo", settings->data_dir);
    collector->parking_dir = string_format("%s/parked", settings->data_dir);
    if (evthread_use_pthreads() != 0 || !(collector->base = event_base_new()))
        return error_errno(err, "starting the event loop");
    watch(collector, SIGINT, EV_SIGNAL | EV_PERSIST, on_stop_signal, NULL);
    watch(collector, SIGTERM, EV_SIGNAL | EV_PERSIST, on_stop_signal, NULL);

    struct store_settings store = {settings->data_dir, settings->resolution_s, on_unnamed,
                                   collector};
    if (!(collector->store = store_create(&store, err)) ||
        !(collector->catalog = catalog_create(collector->store, collector->files_dir, err)))
        return false;
    if (!start_forwarding(collector, err))
        return false;
    start_finding(collector);
    if (!settings->is_private) /* Recording into a directory must not cost it older samples. */
        store_start_upkeep(
            collector->store,
            &(struct store_upkeep){settings->policy, catalog_release, collector->catalog});
    swap_namer(collector, namer_create(collector->store, collector->files_dir,
                                       catalog_find_companion, collector->catalog));
    on_unnamed(collector);
    collector->ingest = ingest_create(
        &(struct ingest_settings){
            .base = collector->base,
            .store = collector->store,
            .catalog = collector->catalog,
            .intake = collector->intake,
            .files_dir = collector->files_dir,
            .parking_dir = collector->parking_dir,
            .worker_count = settings->worker_count,
            .binary_wait_ms = settings->binary_wait_ms,
        },
        err);
    if (!collector->ingest)
        return false;
    collector->http = http_server_create(&(struct http_settings){
        .base = collector->base,
        .address = {settings->data_dir},
        .forwards = collector->forwarder,
        .catalog = collector->catalog,
        .ingest = collector->ingest,
        .data_dir = settings->data_dir,
        .files_dir = collector->files_dir,
        .sql_timeout_ms = settings->sql_timeout_ms,
    });
    return true;
}

static int open_owners_socket(struct collector *collector, const char *name, struct error *err)
{
    char *path = string_format("%s/%s", collector->settings->data_dir, name);
    ARRAY_PUSH(collector->socket_paths, path);
    AUTO_CLOSE fd = net_listen(&(struct net_endpoint){.path = path}, err);
    if (fd < 0 || chmod(path, 0600) == 0)
        return file_take(&fd);
    error_errno(err, "protecting %s", path);
    return -1;
}

/* `farstack` reaches the collector here. It takes the agents' socket as the sign that both are
 * open. */
static bool listen_locally(struct collector *collector, struct error *err)
{
    int fd = open_owners_socket(collector, "http.sock", err);
    if (fd < 0)
        return false;
    http_server_listen(collector->http, fd, NULL);
    if ((fd = open_owners_socket(collector, "agent.sock", err)) < 0)
        return false;
    ingest_listen(collector->ingest, fd, NULL);
    return true;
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
    if ((fd = open_port(settings, &settings->http, "http", &http, err)) < 0)
        return false;
    http_server_listen(collector->http, fd, &collector->guard);
    log_info("listening for agents on %s, HTTP on %s", agents.text, http.text);
    return true;
}

static bool serve_parent(struct collector *collector, struct error *err)
{
    if (!(collector->reader = database_open_reader(collector->settings->data_dir, err)))
        return false;
    watch(collector, STDIN_FILENO, EV_READ, on_stdin_closed, NULL);
    puts("ready");
    fflush(stdout);
    return true;
}

int main(int argc, char **argv)
{
    log_init("farstack-collector");
    inspector_main(argc, argv);
    download_main(argc, argv);
    query_child_main(argc, argv);
    struct error err;
    SCOPED(collector_settings) settings = {0};
    if (!collector_settings_parse(&settings, argc, argv, &err))
        return log_failure(&err);
    if (settings.options.answered)
        return 0;

    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0); /* It takes a lock for every allocation. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* A file size limit is then an error like a full disk. */
    if (settings.is_private)
        signal(SIGTTOU, SIG_IGN); /* It logs from outside the terminal's foreground group. */
    file_raise_limit();
    SCOPED(collector) collector = {.settings = &settings, .namer_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!guard_init(&collector.guard, &settings.guard, &err) || !start_stages(&collector, &err) ||
        !listen_locally(&collector, &err) ||
        !(settings.is_private ? serve_parent : serve_network)(&collector, &err))
        return settings.is_private && err.kind == ERROR_BUSY ? EXIT_DIRECTORY_TAKEN
                                                             : log_failure(&err);
    event_base_dispatch(collector.base);
    return collector.exit_status;
}
