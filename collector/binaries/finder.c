/* A search has a turn at each source. A turn is "owed" from when the catalog asks for it until it
 * has run once, and the catalog, with `status --wait` behind it, waits for exactly the owed turns.
 * Whatever is still lacking then is retried without anybody waiting. A search ends once nothing is
 * lacking or the catalog has released its binary, so retention bounds their number.
 *
 * The debug directories have one thread and each server has its own few, so no source queues behind
 * another. Servers are asked after the directories, which spares downloading what is at hand. A
 * server that is unreachable rests, and turns owed to it meanwhile fail at once: it costs one
 * timeout, however many binaries there are. The peers together count as one more server.
 *
 * The catalog calls the finder with its lock held, so the finder never calls it with its own. */
#include "collector/binaries/finder.h"

#include "collector/binaries/debug_dirs.h"
#include "collector/binaries/fetcher.h"
#include "collector/binaries/peer_fetcher.h"
#include "shared/base/buffer.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define NEVER INT64_MAX

enum {
    LOCAL = 0, /* The index of the directories' turn; the servers' follow. */
    THREADS_PER_SERVER = 4,
    MAX_RETRIES_AT_ONCE = 2, /* Of one server, so that patient retries leave threads free. */
    FIRST_RETRY_MS = 2000,
    MAX_RETRY_MS = 6 * 60 * 60 * 1000,
    MAX_REST_MS = 5 * 60 * 1000,
    SWEEP_MS = 5000,
    SCAN_DUTY = 20,     /* Walking the directories takes at most one part in this of the time, */
    QUICK_SCAN_MS = 50, /* unless it is this quick. */
};

struct turn {
    bool is_asked;   /* It is owed and has not started. */
    bool is_running; /* And is_owed tells whether that run is. */
    bool is_owed;
    int64_t retry_at_ms, backoff_ms;
    char *failure;
};

struct search {
    struct binary_id id;
    uint64_t round;
    size_t index; /* In the finder's list. */
    struct turn turns[];
};

struct server {
    char *public_url;
    size_t turn;
    unsigned retries_running;
    int64_t rest_until_ms, rest_ms;
    struct error rest_cause;
};

struct lane {
    struct finder *finder;
    struct server *server;
    struct fetcher *fetcher; /* It has one of these two. */
    struct peer_fetcher *peer_fetcher;
    pthread_t thread;
};

struct finder {
    struct catalog *catalog;
    const char *scratch_dir;
    struct debug_dirs *dirs;
    struct peers *peers; /* If there are any, they are the first server. */
    pthread_t local_thread;
    size_t server_count;
    struct server *servers;
    struct lane *lanes;
    atomic_bool stopping;

    pthread_mutex_t report_lock; /* Keeps reports in order. Taken before the catalog's. */
    pthread_mutex_t lock;
    pthread_cond_t local_work, server_work;
    bool has_local_work;
    struct map by_id;
    ARRAY(struct search *) searches;
};

void finder_seek(struct finder *finder, const struct binary_id *id, uint64_t round,
                 bool servers_too)
{
    HOLD_LOCK(&finder->lock);
    size_t turn_count = 1 + finder->server_count;
    struct search *search = map_get_pointer(&finder->by_id, binary_id_key(id));
    if (!search) {
        search = memory_zeroed(1, sizeof *search + turn_count * sizeof(struct turn));
        search->id = *id;
        search->index = finder->searches.count;
        for (size_t i = 0; i < turn_count; i++)
            search->turns[i].retry_at_ms = NEVER;
        map_put_pointer(&finder->by_id, binary_id_key(id), search);
        ARRAY_PUSH(finder->searches, search);
    }
    search->round = round;
    size_t near_count = finder->peers ? 2 : 1;
    for (size_t i = 0; i < (servers_too ? turn_count : near_count); i++) {
        search->turns[i].is_asked = true;
        search->turns[i].backoff_ms = 0;
    }
    finder->has_local_work = true;
    pthread_cond_signal(&finder->local_work);
}

void finder_forgive(struct finder *finder)
{
    HOLD_LOCK(&finder->lock);
    for (size_t i = 0; i < finder->server_count; i++)
        finder->servers[i].rest_until_ms = finder->servers[i].rest_ms = 0;
}

static bool is_outstanding(const struct turn *turn)
{
    return turn->is_asked || (turn->is_running && turn->is_owed);
}

static void start_turn(struct turn *turn)
{
    turn->is_owed = turn->is_asked;
    turn->is_asked = false;
    turn->is_running = true;
}

static bool is_over(const struct finder *finder, const struct search *search)
{
    for (const struct turn *turn = search->turns; turn <= &search->turns[finder->server_count];
         turn++)
        if (turn->is_asked || turn->is_running || turn->failure)
            return false;
    return true;
}

static void remove_search(struct finder *finder, struct search *search)
{
    struct search *last = finder->searches.items[--finder->searches.count];
    last->index = search->index;
    finder->searches.items[last->index] = last;
    map_remove(&finder->by_id, binary_id_key(&search->id));
    free(search);
}

/* Returns the round that has ended, or 0 while turns are owed. Frees a search that is over. */
static uint64_t end_turn(struct finder *finder, struct search *search, struct turn *turn,
                         const char *failure, struct buffer *failures)
{
    HOLD_LOCK(&finder->lock);
    turn->is_running = false;
    string_replace(&turn->failure, failure);
    turn->backoff_ms = MIN(MAX(turn->backoff_ms * 2, FIRST_RETRY_MS), MAX_RETRY_MS);
    turn->retry_at_ms = failure ? clock_monotonic_ms() + turn->backoff_ms : NEVER;
    if (turn->is_owed || turn != &search->turns[LOCAL])
        pthread_cond_broadcast(&finder->server_work);

    uint64_t round = search->round;
    for (size_t i = 0; i <= finder->server_count; i++) {
        const struct turn *each = &search->turns[i];
        round = is_outstanding(each) ? 0 : round;
        if (each->failure)
            buffer_printf(failures, "%s%s", failures->size ? "; " : "", each->failure);
    }
    if (is_over(finder, search))
        remove_search(finder, search);
    return round;
}

/* failure is NULL if this source need not be tried again. */
static void report_turn(struct finder *finder, struct search *search, struct turn *turn,
                        const char *failure)
{
    HOLD_LOCK(&finder->report_lock);
    SCOPED_BUFFER failures = {0};
    struct binary_id id = search->id;
    uint64_t round = end_turn(finder, search, turn, failure, &failures);
    if (!finder->stopping) /* An abandoned turn has not ended its round. */
        catalog_report_search(finder->catalog, &id, round,
                              failures.size ? buffer_string(&failures) : NULL);
}

struct local_batch {
    ARRAY(struct search *) searches;
    int64_t sweep_at_ms, scan_at_ms;
};

/* Waits for owed turns, or for the sweep that retries all the others. False when stopping. */
static bool take_local_turns(struct finder *finder, struct local_batch *batch)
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
    ARRAY_EACH (search, finder->searches) {
        struct turn *turn = &(*search)->turns[LOCAL];
        if (turn->is_asked || (is_sweep && turn->retry_at_ms != NEVER)) {
            start_turn(turn);
            ARRAY_PUSH(batch->searches, *search);
        }
    }
    return !finder->stopping;
}

static void rescan_if_due(struct finder *finder, struct local_batch *batch, bool is_first)
{
    int64_t start_ms = clock_monotonic_ms();
    if (start_ms < batch->scan_at_ms)
        return;
    debug_dirs_rescan(finder->dirs, &finder->stopping);
    int64_t took_ms = clock_monotonic_ms() - start_ms;
    /* The first scan reads every file, and so says nothing about the cost of the next. */
    batch->scan_at_ms = is_first || took_ms < QUICK_SCAN_MS ? 0 : start_ms + took_ms * SCAN_DUTY;
}

static void *run_local(void *argument)
{
    struct finder *finder = argument;
    struct local_batch batch = {.sweep_at_ms = clock_monotonic_ms() + SWEEP_MS};
    rescan_if_due(finder, &batch, true);
    while (take_local_turns(finder, &batch)) {
        if (batch.searches.count > 0)
            rescan_if_due(finder, &batch, false);
        for (size_t i = 0; i < batch.searches.count && !finder->stopping; i++) {
            struct search *search = batch.searches.items[i];
            struct error failure;
            bool may_retry = debug_dirs_search(finder->dirs, &search->id, &failure);
            report_turn(finder, search, &search->turns[LOCAL], may_retry ? failure.text : NULL);
        }
    }
    ARRAY_FREE(batch.searches);
    return NULL;
}

/* The search whose turn at the server should come next, and when. Owed turns come first. */
static struct search *choose(const struct finder *finder, const struct server *server,
                             int64_t *at_ms)
{
    struct search *chosen = NULL;
    *at_ms = NEVER;
    ARRAY_EACH (search, finder->searches) {
        const struct turn *turn = &(*search)->turns[server->turn];
        if (turn->is_running || is_outstanding(&(*search)->turns[LOCAL]))
            continue;
        if (turn->is_asked) {
            *at_ms = 0;
            return *search;
        }
        if (turn->retry_at_ms < *at_ms && server->retries_running < MAX_RETRIES_AT_ONCE) {
            chosen = *search;
            *at_ms = turn->retry_at_ms;
        }
    }
    *at_ms = MAX(*at_ms, server->rest_until_ms);
    return chosen;
}

/* Sets failure if the server rests. NULL when stopping. */
static struct search *take_server_turn(struct finder *finder, struct server *server,
                                       struct error *failure)
{
    HOLD_LOCK(&finder->lock);
    while (!finder->stopping) {
        int64_t at_ms, now_ms = clock_monotonic_ms();
        struct search *search = choose(finder, server, &at_ms);
        if (search && at_ms <= now_ms) {
            start_turn(&search->turns[server->turn]);
            server->retries_running += !search->turns[server->turn].is_owed;
            *failure = now_ms < server->rest_until_ms ? server->rest_cause : (struct error){0};
            return search;
        }
        thread_wait_until(&finder->server_work, &finder->lock, MIN(at_ms, now_ms + MAX_REST_MS));
    }
    return NULL;
}

static void judge_server(struct finder *finder, struct server *server, bool was_retry,
                         enum download_outcome outcome, const struct error *failure)
{
    HOLD_LOCK(&finder->lock);
    server->retries_running -= was_retry;
    int64_t now_ms = clock_monotonic_ms();
    if (outcome == DOWNLOAD_NOT_FOUND || (outcome == DOWNLOAD_DONE && was_retry)) {
        server->rest_until_ms = server->rest_ms = 0;
    } else if (outcome == DOWNLOAD_UNREACHABLE && now_ms >= server->rest_until_ms) {
        if (server->rest_ms == 0)
            log_warning("debuginfod server %s: %s; it will be tried again", server->public_url,
                        failure->text);
        server->rest_ms = MIN(MAX(server->rest_ms * 2, FIRST_RETRY_MS), MAX_REST_MS);
        server->rest_until_ms = now_ms + server->rest_ms;
        server->rest_cause = *failure;
    }
}

/* What the peers gain is noticed without asking. A late retry only ends a search that is moot. */
static void postpone_retry(struct finder *finder, struct turn *turn)
{
    HOLD_LOCK(&finder->lock);
    turn->backoff_ms = MAX_RETRY_MS;
}

static enum download_outcome ask_server(const struct lane *lane, const struct binary_id *id,
                                        struct turn *turn, struct error *failure)
{
    if (lane->fetcher)
        return fetcher_search(lane->fetcher, id, !turn->is_owed, failure);
    enum download_outcome outcome = peer_fetcher_search(lane->peer_fetcher, id, failure);
    if (outcome == DOWNLOAD_NOT_FOUND)
        postpone_retry(lane->finder, turn);
    return outcome;
}

static void *run_lane(void *argument)
{
    const struct lane *lane = argument;
    struct finder *finder = lane->finder;
    struct server *server = lane->server;
    struct error failure;
    for (struct search *search; (search = take_server_turn(finder, server, &failure));) {
        struct turn *turn = &search->turns[server->turn];
        bool failed = failure.kind != ERROR_NONE;
        if (!failed) {
            enum download_outcome outcome = ask_server(lane, &search->id, turn, &failure);
            judge_server(finder, server, !turn->is_owed, outcome, &failure);
            failed = outcome != DOWNLOAD_DONE;
        }
        if (failed)
            error_wrap(&failure, "%s", server->public_url);
        report_turn(finder, search, turn, failed ? failure.text : NULL);
    }
    return NULL;
}

/* peers is NULL for a debuginfod server. */
static void start_server(struct finder *finder, size_t index, struct fetcher_settings settings,
                         const char *url, const struct peer_access *peers)
{
    struct server *server = &finder->servers[index];
    *server = (struct server){fetcher_public_url(url), .turn = LOCAL + 1 + index};
    settings.url = url;
    for (size_t i = 0; i < THREADS_PER_SERVER; i++) {
        struct lane *lane = &finder->lanes[index * THREADS_PER_SERVER + i];
        *lane = (struct lane){finder, server};
        if (peers)
            lane->peer_fetcher = peer_fetcher_create(&settings, peers, finder->peers);
        else
            lane->fetcher = fetcher_create(&settings);
        lane->thread = thread_start("debuginfod", run_lane, lane);
    }
}

struct finder *finder_create(const struct finder_sources *sources, struct catalog *catalog,
                             struct intake *intake, const char *scratch_dir)
{
    const struct peer_access *peers = sources->peers.url ? &sources->peers : NULL;
    size_t server_count = sources->urls.count + (peers != NULL);
    struct finder *finder = NEW(struct finder);
    *finder = (struct finder){
        .catalog = catalog,
        .scratch_dir = scratch_dir,
        .dirs = debug_dirs_create(sources->dirs.items, sources->dirs.count, catalog, intake),
        .peers = peers ? peers_create(peers, sources->timeout_ms, catalog) : NULL,
        .server_count = server_count,
        .servers = NEW_ARRAY(struct server, server_count),
        .lanes = NEW_ARRAY(struct lane, server_count * THREADS_PER_SERVER),
        .report_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .local_work = PTHREAD_COND_INITIALIZER,
        .server_work = PTHREAD_COND_INITIALIZER,
    };
    download_remove_scratch(scratch_dir);
    finder->local_thread = thread_start("debug-dirs", run_local, finder);
    struct fetcher_settings settings = {
        catalog,          intake, NULL, scratch_dir, sources->timeout_ms, sources->max_bytes,
        &finder->stopping};
    size_t index = 0;
    if (peers)
        start_server(finder, index++, settings, peers->url, peers);
    ARRAY_EACH (url, sources->urls)
        start_server(finder, index++, settings, *url, NULL);
    return finder;
}

static void stop_threads(struct finder *finder)
{
    {
        HOLD_LOCK(&finder->lock);
        finder->stopping = true;
        pthread_cond_signal(&finder->local_work);
        pthread_cond_broadcast(&finder->server_work);
    }
    pthread_join(finder->local_thread, NULL);
    for (size_t i = 0; i < finder->server_count * THREADS_PER_SERVER; i++) {
        pthread_join(finder->lanes[i].thread, NULL);
        fetcher_destroy(finder->lanes[i].fetcher);
        peer_fetcher_destroy(finder->lanes[i].peer_fetcher);
    }
}

void finder_destroy(struct finder *finder)
{
    if (!finder)
        return;
    stop_threads(finder);
    peers_destroy(finder->peers);
    download_remove_scratch(finder->scratch_dir);
    debug_dirs_destroy(finder->dirs);
    ARRAY_EACH (search, finder->searches) {
        for (size_t i = 0; i <= finder->server_count; i++)
            free((*search)->turns[i].failure);
        free(*search);
    }
    for (size_t i = 0; i < finder->server_count; i++)
        free(finder->servers[i].public_url);
    ARRAY_FREE(finder->searches);
    map_deinit(&finder->by_id);
    free(finder->servers);
    free(finder->lanes);
    free(finder);
}
