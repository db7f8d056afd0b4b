/* Schedules the searches for missing files.
 *
 * A search belongs to one binary, and has one lookup for each source. When the catalog requests a
 * search, it waits until each requested lookup has run once, and so do parked batches and `farstack
 * status --wait`. Such a run is called awaited here. A lookup that fails is retried with
 * exponential backoff, and nobody waits for the retries. A search ends when no file is missing or
 * retention has deleted its binary, which bounds the number of searches.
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

#include "collector/binaries/finder/debug_dirs.h"
#include "collector/binaries/finder/fetcher.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

#define NEVER INT64_MAX

enum {
    LOCAL = 0, /* The index of the directories' lookup. The servers' lookups follow it. */
    THREADS_PER_SERVER = 4,
    MAX_RETRIES_AT_ONCE = 2, /* For each server, so that slow retries leave threads free. */
    FIRST_RETRY_MS = 2000,
    MAX_RETRY_MS = 6 * 60 * 60 * 1000,
    MAX_SERVER_BACKOFF_MS = 5 * 60 * 1000,
    SWEEP_MS = 5000,    /* How often failed lookups in the directories are retried. */
    SCAN_DUTY = 20,     /* Scanning the directories may take at most 1/20 of the time. */
    QUICK_SCAN_MS = 50, /* A scan that is quicker than this is exempt from that limit. */
};

/* The state of one search at one source. */
struct lookup {
    bool is_requested; /* The catalog has requested a run, which has not started yet. */
    bool is_running;
    bool is_awaited; /* The current run was requested, and so is not a retry. */
    int64_t retry_at_ms, backoff_ms;
    char *failure; /* Why the last run failed, or NULL. */
};

struct search {
    struct binary_id id;
    uint64_t round;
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

    /* Keeps reports to the catalog in order. Take it before any other lock. */
    pthread_mutex_t report_lock;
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
    size_t count_without_servers = finder->peers ? 2 : 1;
    for (size_t i = 0; i < (include_servers ? lookup_count : count_without_servers); i++) {
        search->lookups[i].is_requested = true;
        search->lookups[i].backoff_ms = 0;
    }
    finder->has_local_work = true;
    pthread_cond_signal(&finder->local_work);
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

/* Records a lookup's result, appends every source's latest failure to `failures`, and frees the
 * search if it is finished. Returns the search's round, or 0 if the catalog is still waiting for
 * another lookup. */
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
    bool is_finished = true;
    for (size_t i = 0; i <= finder->server_count; i++) {
        const struct lookup *each = &search->lookups[i];
        if (is_outstanding(each))
            round = 0;
        if (each->failure)
            buffer_printf(failures, "%s%s", failures->size ? "; " : "", each->failure);
        if (each->is_requested || each->is_running || each->failure)
            is_finished = false;
    }
    if (is_finished) {
        map_remove(&finder->searches, binary_id_key(&search->id));
        free(search);
    }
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

/* Fills the batch with the searches whose directory lookup should run now. It waits until one is
 * requested or until the next sweep, which retries all that have failed. Returns false when the
 * finder is stopping. */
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
    struct debug_dirs *dirs = debug_dirs_create(finder->sources, finder->catalog, finder->intake);
    AUTO_FREE struct local_batch batch = {.sweep_at_ms = clock_monotonic_ms() + SWEEP_MS};
    /* The first scan reads every file, so its duration does not predict that of later scans. */
    debug_dirs_rescan(dirs, &finder->stopping);
    while (take_local_lookups(finder, &batch)) {
        int64_t start_ms = clock_monotonic_ms();
        if (batch.searches.count > 0 && start_ms >= batch.scan_at_ms) {
            debug_dirs_rescan(dirs, &finder->stopping);
            int64_t took_ms = clock_monotonic_ms() - start_ms;
            batch.scan_at_ms = took_ms < QUICK_SCAN_MS ? 0 : start_ms + took_ms * SCAN_DUTY;
        }
        for (size_t i = 0; i < batch.searches.count && !finder->stopping; i++) {
            struct search *search = batch.searches.items[i];
            struct error failure;
            bool may_retry = debug_dirs_search(dirs, &search->id, &failure);
            report_lookup(finder, search, &search->lookups[LOCAL], may_retry ? failure.text : NULL);
        }
    }
    debug_dirs_destroy(dirs);
    return NULL;
}

/* Returns the search to run next on this server, or NULL, and sets *at_ms to when it may start.
 * Requested lookups come before retries. */
static struct search *next_search(const struct finder *finder, const struct server *server,
                                  int64_t *at_ms)
{
    struct search *chosen = NULL;
    *at_ms = NEVER;
    MAP_EACH (item, &finder->searches) {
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
static struct search *take_server_lookup(struct finder *finder, struct server *server,
                                         struct error *failure)
{
    HOLD_LOCK(&finder->lock);
    while (!finder->stopping) {
        int64_t at_ms, now_ms = clock_monotonic_ms();
        struct search *search = next_search(finder, server, &at_ms);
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

/* Marks an unreachable server as down, for twice as long each time, and clears that when the server
 * responds. DOWNLOAD_DONE on a first attempt proves nothing, because the fetcher may have had
 * nothing to request. */
static void update_backoff(struct server *server, struct lookup *lookup,
                           enum download_outcome outcome, const struct error *failure)
{
    HOLD_LOCK(&server->finder->lock);
    /* peers.c requests a search when a peer gains a file, so the one late retry on the peers only
     * serves to finish a search that is no longer needed. */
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

static void *run_worker(void *argument)
{
    struct server *server = argument;
    struct finder *finder = server->finder;
    struct fetcher fetcher = {finder->sources, finder->catalog, finder->intake, &finder->stopping};
    fetcher.inspector = intake_create_inspector(finder->intake);
    fetcher.downloader = downloader_create(&finder->stopping);
    struct error failure;
    for (struct search *search; (search = take_server_lookup(finder, server, &failure));) {
        struct lookup *lookup = &search->lookups[server->lookup];
        enum download_outcome outcome = DOWNLOAD_UNREACHABLE;
        if (failure.kind == ERROR_NONE) {
            outcome = server->url
                          ? fetcher_search_server(&fetcher, server->url, &search->id,
                                                  !lookup->is_awaited, &failure)
                          : fetcher_search_peers(&fetcher, finder->peers, &search->id, &failure);
            update_backoff(server, lookup, outcome, &failure);
        }
        if (outcome != DOWNLOAD_DONE)
            error_wrap(&failure, "%s", server->public_url);
        report_lookup(finder, search, lookup, outcome == DOWNLOAD_DONE ? NULL : failure.text);
    }
    downloader_destroy(fetcher.downloader);
    inspector_destroy(fetcher.inspector);
    return NULL;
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
        server->public_url = fetcher_public_url(url ?: sources->peers.url);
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
    MAP_EACH (item, &finder->searches) {
        struct search *search = map_pointer(item->value);
        for (size_t i = 0; i <= finder->server_count; i++)
            free(search->lookups[i].failure);
        free(search);
    }
    map_deinit(&finder->searches);
    free(finder->servers);
    free(finder);
}
