/* Schedules and runs the searches for missing files.
 *
 * A search belongs to one binary, and has one lookup for each source. When the catalog requests a
 * search, it waits until each requested lookup has run once, and so do parked batches and `farstack
 * status --wait`. Such a run is called awaited here. A lookup that fails is retried with
 * exponential backoff, and nobody waits for the retries. A search ends when no file is missing or
 * the catalog evicts its binary, which bounds the number of searches.
 *
 * The debug directories have one thread and each server has its own few, so a slow source never
 * delays another. Servers are tried after the directories, to avoid downloading a file that is
 * already here. The peers together count as one server.
 *
 * An unreachable server is marked as down for a while, and awaited lookups on it fail at once
 * during that time. It therefore costs one timeout, however many binaries there are.
 *
 * The catalog calls the finder with the catalog's lock held. To avoid deadlock, the finder never
 * calls the catalog while it holds finder->lock. */
#include "collector/binaries/finder.h"

#include <inttypes.h>
#include <stdio.h>

#include "collector/binaries/finder/debug_dirs.h"
#include "collector/binaries/finder/download.h"
#include "collector/binaries/finder/peers.h"
#include "collector/binaries/offers.h"
#include "collector/binaries/relatives.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

#define NEVER INT64_MAX

enum {
    LOCAL = 0, /* The index of the debug directories in search->lookups. The servers follow. */
    THREADS_PER_SERVER = 4,
    MAX_RETRIES_AT_ONCE = 2, /* For each server, so that slow retries leave threads free. */
    FIRST_RETRY_MS = 2000,
    MAX_RETRY_MS = 6 * 60 * 60 * 1000,
    MAX_SERVER_BACKOFF_MS = 5 * 60 * 1000,
    SWEEP_MS = 5000,    /* How often failed lookups in the debug directories are retried. */
    SCAN_DUTY = 20,     /* Scanning the directories may take at most 1/20 of the time. */
    QUICK_SCAN_MS = 50, /* A directory scan that is quicker than this is exempt from SCAN_DUTY. */
    /* These limits on a download's time are multiples of --debuginfod-timeout. */
    FIRST_TOTAL_FACTOR = 6,
    RETRY_STALL_FACTOR = 9, /* A server may have to unpack a large archive before it sends. */
    RETRY_TOTAL_FACTOR = 180,
};

/* The state of the search for one binary's files at one source, such as a debuginfod server. */
struct lookup {
    bool is_requested; /* The catalog has requested this lookup, and it has not started yet. */
    bool is_running;
    bool is_awaited; /* The running lookup is not a retry, so the catalog waits for it. */
    int64_t retry_at_ms, backoff_ms;
    char *failure; /* Why the last run failed, or NULL. */
};

struct search {
    struct binary_id id;
    uint64_t round;
    bool is_cancelled; /* The search ends as soon as no lookup is running. */
    struct lookup lookups[];
};

struct server {
    struct finder *finder;
    const char *url; /* NULL if this server stands for the peers. */
    char *public_url;
    size_t lookup; /* The index of this server's lookup in each search. */
    pthread_t threads[THREADS_PER_SERVER];
    unsigned retries_running;
    int64_t down_until_ms, backoff_ms;
    struct error down_reason;
};

struct finder {
    const struct finder_sources *sources;
    struct catalog *catalog;
    struct intake *intake;
    struct peers *peers; /* NULL without --peers. Otherwise the peers are servers[0]. */
    pthread_t local_thread;
    size_t server_count;
    struct server *servers;
    atomic_bool stopping;

    pthread_mutex_t report_lock; /* Orders the reports to the catalog. Take it before any other. */
    pthread_mutex_t lock;
    pthread_cond_t local_work, server_work;
    bool has_local_work;
    struct map searches; /* id -> struct search */
};

void finder_search(struct finder *finder, const struct binary_id *id, uint64_t round,
                   bool include_servers)
{
    HOLD_LOCK(&finder->lock);
    size_t lookup_count = 1 + finder->server_count;
    struct search *search = map_get_pointer(&finder->searches, binary_id_key(id));
    if (!search) {
        search = memory_zeroed(1, sizeof *search + lookup_count * sizeof(struct lookup));
        search->id = *id;
        for (size_t i = 0; i < lookup_count; i++)
            search->lookups[i].retry_at_ms = NEVER;
        map_put_pointer(&finder->searches, binary_id_key(id), search);
    }
    search->round = round;
    search->is_cancelled = false;
    size_t count_without_servers = finder->peers ? 2 : 1;
    for (size_t i = 0; i < (include_servers ? lookup_count : count_without_servers); i++) {
        search->lookups[i].is_requested = true;
        search->lookups[i].backoff_ms = 0;
    }
    finder->has_local_work = true;
    pthread_cond_signal(&finder->local_work);
}

static void free_search(const struct finder *finder, struct search *search)
{
    for (size_t i = 0; i <= finder->server_count; i++)
        free(search->lookups[i].failure);
    free(search);
}

static void free_if_finished(struct finder *finder, struct search *search)
{
    for (size_t i = 0; i <= finder->server_count; i++) {
        const struct lookup *lookup = &search->lookups[i];
        bool has_work = lookup->is_requested || lookup->failure;
        if (lookup->is_running || (has_work && !search->is_cancelled))
            return;
    }
    map_remove(&finder->searches, binary_id_key(&search->id));
    free_search(finder, search);
}

void finder_cancel(struct finder *finder, const struct binary_id *id)
{
    HOLD_LOCK(&finder->lock);
    struct search *search = map_get_pointer(&finder->searches, binary_id_key(id));
    if (!search)
        return;
    search->is_cancelled = true;
    free_if_finished(finder, search);
}

void finder_reset_backoff(struct finder *finder)
{
    HOLD_LOCK(&finder->lock);
    for (size_t i = 0; i < finder->server_count; i++)
        finder->servers[i].down_until_ms = finder->servers[i].backoff_ms = 0;
}

/* Returns whether the catalog is waiting for this lookup. */
static bool is_outstanding(const struct lookup *lookup)
{
    return lookup->is_requested || (lookup->is_running && lookup->is_awaited);
}

static void start_lookup(struct lookup *lookup)
{
    lookup->is_awaited = lookup->is_requested;
    lookup->is_requested = false;
    lookup->is_running = true;
}

/* Records a lookup's result, appends each source's failure to `failures`, and frees the search if
 * it is finished. Returns search->round, or 0 while the catalog still waits for another source. */
static uint64_t end_lookup(struct finder *finder, struct search *search, struct lookup *lookup,
                           const char *failure, struct buffer *failures)
{
    HOLD_LOCK(&finder->lock);
    lookup->is_running = false;
    string_replace(&lookup->failure, failure);
    lookup->backoff_ms = MIN(MAX(lookup->backoff_ms * 2, FIRST_RETRY_MS), MAX_RETRY_MS);
    lookup->retry_at_ms = failure ? clock_monotonic_ms() + lookup->backoff_ms : NEVER;
    if (lookup->is_awaited || lookup != &search->lookups[LOCAL])
        pthread_cond_broadcast(&finder->server_work);

    uint64_t round = search->round;
    for (size_t i = 0; i <= finder->server_count; i++) {
        const struct lookup *each = &search->lookups[i];
        if (is_outstanding(each))
            round = 0;
        if (each->failure)
            buffer_printf(failures, "%s%s", failures->size ? "; " : "", each->failure);
    }
    free_if_finished(finder, search);
    return round;
}

/* Ends a lookup and tells the catalog. `failure` is NULL if the lookup needs no retry. */
static void report_lookup(struct finder *finder, struct search *search, struct lookup *lookup,
                          const char *failure)
{
    HOLD_LOCK(&finder->report_lock);
    SCOPED_BUFFER failures = {0};
    struct binary_id id = search->id;
    uint64_t round = end_lookup(finder, search, lookup, failure, &failures);
    if (!finder->stopping) /* A cancelled lookup must not count as tried. */
        catalog_report_search(finder->catalog, &id, round,
                              failures.size ? buffer_string(&failures) : NULL);
}

struct local_batch {
    ARRAY(struct search *) searches;
    int64_t sweep_at_ms, scan_at_ms;
};

/* Waits until a lookup in the debug directories is requested, or it is time to retry the failed
 * ones, and lists their searches in `batch`. Returns false when the finder is stopping. */
static bool take_local_lookups(struct finder *finder, struct local_batch *batch)
{
    HOLD_LOCK(&finder->lock);
    while (!finder->stopping && !finder->has_local_work &&
           thread_wait_until(&finder->local_work, &finder->lock, batch->sweep_at_ms))
        continue;
    finder->has_local_work = false;
    bool is_sweep = clock_monotonic_ms() >= batch->sweep_at_ms;
    if (is_sweep)
        batch->sweep_at_ms = MAX(clock_monotonic_ms() + SWEEP_MS, batch->scan_at_ms);
    batch->searches.count = 0;
    MAP_EACH (item, &finder->searches) {
        struct search *search = map_pointer(item->value);
        struct lookup *lookup = &search->lookups[LOCAL];
        if (lookup->is_requested || (is_sweep && lookup->retry_at_ms != NEVER)) {
            start_lookup(lookup);
            ARRAY_PUSH(batch->searches, search);
        }
    }
    return !finder->stopping;
}

static void *run_local(void *argument)
{
    struct finder *finder = argument;
    struct debug_dirs *dirs =
        debug_dirs_create(finder->sources, finder->catalog, finder->intake, &finder->stopping);
    AUTO_FREE struct local_batch batch = {.sweep_at_ms = clock_monotonic_ms() + SWEEP_MS};
    struct inspector *inspector = intake_create_inspector(finder->intake);
    /* The first scan reads every file, so its duration does not predict that of later scans. */
    debug_dirs_rescan(dirs);
    while (take_local_lookups(finder, &batch)) {
        int64_t start_ms = clock_monotonic_ms();
        if (batch.searches.count > 0 && start_ms >= batch.scan_at_ms) {
            debug_dirs_rescan(dirs);
            int64_t took_ms = clock_monotonic_ms() - start_ms;
            batch.scan_at_ms = took_ms < QUICK_SCAN_MS ? 0 : start_ms + took_ms * SCAN_DUTY;
        }
        debug_dirs_search_new(dirs);
        for (size_t i = 0; i < batch.searches.count && !finder->stopping; i++) {
            struct search *search = batch.searches.items[i];
            struct error failure;
            /* A retry can skip this, because a relative's new file is offered when it arrives. */
            if (search->lookups[LOCAL].is_awaited)
                relatives_share(finder->catalog, inspector, &search->id);
            bool may_retry = debug_dirs_search(dirs, &search->id, &failure);
            report_lookup(finder, search, &search->lookups[LOCAL], may_retry ? failure.text : NULL);
        }
    }
    inspector_destroy(inspector);
    debug_dirs_destroy(dirs);
    return NULL;
}

/* Returns the search to run next on this server, or NULL, and sets *at_ms to when it may start.
 * Requested lookups come before retries. */
static struct search *next_search(const struct server *server, int64_t *at_ms)
{
    struct search *chosen = NULL;
    *at_ms = NEVER;
    MAP_EACH (item, &server->finder->searches) {
        struct search *search = map_pointer(item->value);
        const struct lookup *lookup = &search->lookups[server->lookup];
        if (lookup->is_running || is_outstanding(&search->lookups[LOCAL]))
            continue;
        if (lookup->is_requested) {
            *at_ms = 0;
            return search;
        }
        if (lookup->retry_at_ms < *at_ms && server->retries_running < MAX_RETRIES_AT_ONCE) {
            chosen = search;
            *at_ms = lookup->retry_at_ms;
        }
    }
    *at_ms = MAX(*at_ms, server->down_until_ms);
    return chosen;
}

/* Waits for a lookup to run on this server, and returns its search, or NULL when the finder is
 * stopping. If the server is down, `failure` gets the reason, and otherwise it is cleared. */
static struct search *take_server_lookup(struct server *server, struct error *failure)
{
    struct finder *finder = server->finder;
    HOLD_LOCK(&finder->lock);
    while (!finder->stopping) {
        int64_t at_ms, now_ms = clock_monotonic_ms();
        struct search *search = next_search(server, &at_ms);
        if (search && at_ms <= now_ms) {
            start_lookup(&search->lookups[server->lookup]);
            server->retries_running += !search->lookups[server->lookup].is_awaited;
            *failure = now_ms < server->down_until_ms ? server->down_reason : (struct error){0};
            return search;
        }
        thread_wait_until(&finder->server_work, &finder->lock,
                          MIN(at_ms, now_ms + MAX_SERVER_BACKOFF_MS));
    }
    return NULL;
}

/* Marks an unreachable server as down, for twice as long each time, until it responds. A successful
 * lookup ends the backoff only if it was a retry, because a first one may have sent no request. */
static void update_backoff(struct server *server, struct lookup *lookup,
                           enum download_outcome outcome, const struct error *failure)
{
    HOLD_LOCK(&server->finder->lock);
    /* If no peer has the file, retry as late as possible, because peers.c starts a search when a
     * peer gains it. The retry only serves to free a search that is no longer needed. */
    if (!server->url && outcome == DOWNLOAD_NOT_FOUND)
        lookup->backoff_ms = MAX_RETRY_MS;
    bool was_retry = !lookup->is_awaited;
    server->retries_running -= was_retry;
    int64_t now_ms = clock_monotonic_ms();
    if (outcome == DOWNLOAD_NOT_FOUND || (outcome == DOWNLOAD_DONE && was_retry)) {
        server->down_until_ms = server->backoff_ms = 0;
    } else if (outcome == DOWNLOAD_UNREACHABLE && now_ms >= server->down_until_ms) {
        if (server->backoff_ms == 0)
            log_warning("debuginfod server %s: %s; it will be tried again", server->public_url,
                        failure->text);
        server->backoff_ms =
            MIN(MAX(server->backoff_ms * 2, FIRST_RETRY_MS), MAX_SERVER_BACKOFF_MS);
        server->down_until_ms = now_ms + server->backoff_ms;
        server->down_reason = *failure;
    }
}

/* One of our threads that download from one debuginfod server, and the lookup that it is
 * running. */
struct worker {
    const struct finder *finder;
    const struct server *server;
    struct inspector *inspector;
    struct downloader *downloader;
    const struct binary_id *id;
    bool is_retry;
};

struct fetch {
    const struct worker *worker;
    struct binary_id id;
    enum file_role role;
    bool is_companion;
    unsigned features; /* Those of the file that was downloaded. */
};

typedef ARRAY(struct fetch) fetch_list;

static fetch_list list_fetches(const struct worker *worker)
{
    AUTO_FREE struct missing_files missing =
        catalog_list_missing(worker->finder->catalog, worker->id);
    bool is_peer = !worker->server->url;
    fetch_list fetches = {0};
    if (missing.dwarf || (missing.trusted_dwarf && (is_peer || !worker->is_retry)))
        ARRAY_PUSH(fetches, (struct fetch){worker, *worker->id, FILE_ROLE_NAMES});
    if (missing.code)
        ARRAY_PUSH(fetches, (struct fetch){worker, *worker->id, FILE_ROLE_CODE});
    ARRAY_EACH (companion, missing.companions)
        if (is_peer || companion->kind == COMPANION_DWZ) /* Only peers have dwo files. */
            ARRAY_PUSH(fetches, (struct fetch){worker, companion->id, FILE_ROLE_NAMES, true});
    return fetches;
}

/* Returns the source to record for the file in the last response, which decides how much the file
 * is trusted. A collector states the source in a header, and other servers do not. */
static enum file_source response_source(const struct worker *worker)
{
    enum file_source fallback = worker->server->url ? FILE_SOURCE_DEBUGINFOD : FILE_SOURCE_AGENT;
    return peer_offer_rank(downloader_header(worker->downloader, OFFER_SOURCE_HEADER, fallback));
}

/* Downloads a file and passes it to the intake. */
static enum download_outcome download_file(struct fetch *fetch, struct download download,
                                           struct error *err)
{
    const struct worker *worker = fetch->worker;
    struct incoming_file incoming = {.id = fetch->id};
    if (!intake_begin(worker->finder->intake, &incoming, err))
        return DOWNLOAD_FAILED;
    download.file = &incoming;
    download.max_bytes = worker->finder->sources->max_bytes;
    enum download_outcome outcome = download_run(worker->downloader, &download, err);
    if (outcome != DOWNLOAD_DONE) {
        intake_abandon(&incoming);
        return outcome;
    }

    const char *url = worker->server->public_url;
    if (download.peers)
        snprintf(incoming.file.origin, sizeof incoming.file.origin, "peer %s", download.address);
    else
        intake_set_origin(&incoming, FILE_SOURCE_DEBUGINFOD, url);
    incoming.file.source = response_source(worker);
    if (!intake_run(worker->finder->intake, worker->inspector, &incoming, err)) {
        error_wrap(err, "refused its file");
        return DOWNLOAD_FAILED;
    }
    fetch->features = incoming.file.features;
    if (incoming.result == CATALOG_ADDED && download.peers)
        log_info("downloaded %s from the peer at %s", download.path, download.address);
    else if (incoming.result == CATALOG_ADDED)
        log_info("downloaded %s from %s", download.path + strlen("/buildid/"), url);
    return DOWNLOAD_DONE;
}

/* Returns whether the file is still missing. Another source may supply it during the download. */
static bool is_wanted(void *context)
{
    const struct fetch *fetch = context;
    struct binary_record record;
    if (fetch->worker->finder->stopping)
        return false;
    if (!catalog_describe(fetch->worker->finder->catalog, &fetch->id, &record))
        return true;
    if (fetch->role == FILE_ROLE_CODE)
        return !binary_record_has_required_file(&record);
    return !binary_record_has_trusted_dwarf(&record);
}

static enum download_outcome fetch_from_server(struct fetch *fetch, struct error *err)
{
    if (!is_wanted(fetch))
        return DOWNLOAD_CANCELLED;
    const struct worker *worker = fetch->worker;
    bool is_code = fetch->role == FILE_ROLE_CODE;
    AUTO_FREE char *path = string_format("/buildid/%s/%s", BINARY_ID_HEX(&fetch->id),
                                         is_code ? "executable" : "debuginfo");
    int64_t timeout_ms = worker->finder->sources->timeout_ms;
    struct download download = {NULL, worker->server->url, path, .is_wanted = is_wanted,
                                .context = fetch};
    download.stall_ms = timeout_ms * (worker->is_retry ? RETRY_STALL_FACTOR : 1);
    download.total_ms = timeout_ms * (worker->is_retry ? RETRY_TOTAL_FACTOR : FIRST_TOTAL_FACTOR);
    enum download_outcome outcome = download_file(fetch, download, err);
    if (outcome != DOWNLOAD_DONE || fetch->is_companion || !is_wanted(fetch))
        return outcome;
    if (fetch->features & (is_code ? FILE_HAS_CODE : FILE_HAS_DWARF))
        error_set(err, ERROR_INPUT, "its file may be of another program with the same build-id");
    else
        error_set(err, ERROR_INPUT, "its file has no %s", is_code ? "code" : "DWARF");
    return DOWNLOAD_NOT_FOUND;
}

/* Downloads a binary's missing files from one server. Returns the worst outcome, with `failure`. */
static enum download_outcome search_server(const struct worker *worker, struct error *failure)
{
    AUTO_FREE fetch_list fetches = list_fetches(worker);
    enum download_outcome worst = DOWNLOAD_DONE;
    for (size_t i = 0; i < fetches.count && worst != DOWNLOAD_UNREACHABLE; i++) {
        struct error err = {0};
        enum download_outcome outcome = fetch_from_server(&fetches.items[i], &err);
        if (outcome != DOWNLOAD_CANCELLED && outcome > worst) {
            worst = outcome;
            *failure = err;
        }
    }
    return worst;
}

/* Downloads the file only if a HEAD request shows that it is better than the present one. */
static enum download_outcome fetch_from_peer(struct fetch *fetch, const char *address,
                                             struct error *err)
{
    const struct worker *worker = fetch->worker;
    const struct finder_sources *sources = worker->finder->sources;
    AUTO_FREE char *path = string_format(
        "/buildid/%s/%s?fingerprint=%" PRIu64, BINARY_ID_HEX(&fetch->id),
        fetch->role == FILE_ROLE_CODE ? "executable" : "names", fetch->id.fingerprint);
    struct download download = {&sources->peers, address, path, .stall_ms = sources->timeout_ms};
    enum download_outcome outcome = download_run(worker->downloader, &download, err);
    if (outcome != DOWNLOAD_DONE)
        return outcome;
    struct binary_file offered = {.source = response_source(worker)};
    offered.features = (unsigned)downloader_header(worker->downloader, OFFER_FEATURES_HEADER, 0);
    struct binary_record record = {0};
    catalog_describe(worker->finder->catalog, &fetch->id, &record);
    if (!binary_record_prefers(&record, fetch->role, &offered))
        return DOWNLOAD_NOT_FOUND;
    return download_file(fetch, download, err);
}

/* Asks each peer for a binary's missing files. Returns DOWNLOAD_DONE if none is missing afterwards,
 * and otherwise fills `failure`. An unreachable peer needs no retry, because peers.c reads its
 * whole list of files when it responds again. */
static enum download_outcome search_peers(const struct worker *worker, struct error *failure)
{
    const struct finder *finder = worker->finder;
    enum download_outcome worst = DOWNLOAD_NOT_FOUND;
    error_set(failure, ERROR_INPUT, "not found");
    AUTO_FREE peer_addresses addresses = peers_list_usable(finder->peers);
    for (size_t i = 0; i < addresses.count && !finder->stopping; i++) {
        const char *address = addresses.items[i].text;
        AUTO_FREE fetch_list fetches = list_fetches(worker);
        ARRAY_EACH (fetch, fetches) {
            struct error err = {0};
            enum download_outcome outcome = fetch_from_peer(fetch, address, &err);
            if (outcome == DOWNLOAD_UNREACHABLE || outcome == DOWNLOAD_CANCELLED) {
                peers_note_unusable(finder->peers, address);
                break;
            }
            if (outcome == DOWNLOAD_FAILED) {
                worst = outcome;
                error_set(failure, err.kind, "%s: %s", address, err.text);
            }
        }
    }
    AUTO_FREE struct missing_files missing = catalog_list_missing(finder->catalog, worker->id);
    return missing.code || missing.dwarf || missing.companions.count > 0 ? worst : DOWNLOAD_DONE;
}

static void *run_worker(void *argument)
{
    struct server *server = argument;
    struct finder *finder = server->finder;
    struct worker worker = {finder, server, intake_create_inspector(finder->intake),
                            downloader_create(&finder->stopping)};
    struct error failure;
    for (struct search *search; (search = take_server_lookup(server, &failure));) {
        struct lookup *lookup = &search->lookups[server->lookup];
        enum download_outcome outcome = DOWNLOAD_UNREACHABLE;
        if (failure.kind == ERROR_NONE) {
            worker.id = &search->id;
            worker.is_retry = !lookup->is_awaited;
            outcome = (server->url ? search_server : search_peers)(&worker, &failure);
            update_backoff(server, lookup, outcome, &failure);
        }
        if (outcome != DOWNLOAD_DONE)
            error_wrap(&failure, "%s", server->public_url);
        report_lookup(finder, search, lookup, outcome == DOWNLOAD_DONE ? NULL : failure.text);
    }
    downloader_destroy(worker.downloader);
    inspector_destroy(worker.inspector);
    return NULL;
}

/* Returns the URL without its user and password, for use in messages. The caller frees it. */
static char *without_credentials(const char *url)
{
    const char *authority = strstr(url, "://") + 3; /* Every URL was checked to have a scheme. */
    const char *at = memrchr(authority, '@', strcspn(authority, "/"));
    return string_format("%.*s%s", (int)(authority - url), url, at ? at + 1 : authority);
}

struct finder *finder_create(const struct finder_sources *sources, struct catalog *catalog,
                             struct intake *intake)
{
    size_t first_url = sources->peers.url ? 1 : 0;
    struct finder *finder = NEW(struct finder);
    *finder = (struct finder){sources, catalog, intake};
    finder->report_lock = finder->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    finder->local_work = finder->server_work = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    finder->peers = sources->peers.url ? peers_create(sources, catalog) : NULL;
    finder->server_count = first_url + sources->urls.count;
    finder->servers = NEW_ARRAY(struct server, finder->server_count);
    finder->local_thread = thread_start("debug-dirs", run_local, finder);
    for (size_t i = 0; i < finder->server_count; i++) {
        const char *url = i < first_url ? NULL : sources->urls.items[i - first_url];
        struct server *server = &finder->servers[i];
        *server = (struct server){finder, url, .lookup = LOCAL + 1 + i};
        server->public_url = without_credentials(url ?: sources->peers.url);
        for (size_t t = 0; t < THREADS_PER_SERVER; t++)
            server->threads[t] = thread_start("debuginfod", run_worker, server);
    }
    return finder;
}

void finder_destroy(struct finder *finder)
{
    if (!finder)
        return;
    pthread_mutex_lock(&finder->lock);
    finder->stopping = true;
    pthread_cond_signal(&finder->local_work);
    pthread_cond_broadcast(&finder->server_work);
    pthread_mutex_unlock(&finder->lock);
    pthread_join(finder->local_thread, NULL);
    for (size_t i = 0; i < finder->server_count; i++) {
        for (size_t t = 0; t < THREADS_PER_SERVER; t++)
            pthread_join(finder->servers[i].threads[t], NULL);
        free(finder->servers[i].public_url);
    }

    peers_destroy(finder->peers);
    MAP_EACH (item, &finder->searches)
        free_search(finder, map_pointer(item->value));
    map_deinit(&finder->searches);
    free(finder->servers);
    free(finder);
}
