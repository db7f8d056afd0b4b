/* The namer works in rounds. A round reads unnamed locations from the store, one binary at a time,
 * has the inspector name them, and writes all the names back in one transaction.
 *
 * A commit costs more than naming a hundred locations, so rounds should be large. While new batches
 * keep arriving, the namer therefore delays the next round, until no batch has been stored for
 * QUIET_MS or MAX_DELAY_MS has passed since the last round. */
#include "collector/naming/namer.h"

#include "collector/inspector/inspector.h"
#include "collector/store/store.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    LOCATIONS_PER_BINARY = 4096, /* The most locations of one binary in one round. */
    LOCATIONS_PER_ROUND = 8192,
    BINARIES_PER_ROUND = 64,
    ROUND_MS = 250,
    QUIET_MS = 50, /* This is longer than the gap between two commits of a busy store. */
    MAX_DELAY_MS = 1000,
    TIMEOUT_MS = 120000, /* This must be enough to inflate and index a gigabyte of DWARF. */
    FIRST_BACKOFF_MS = 250,
    MAX_BACKOFF_MS = 30000,
};

struct namer {
    struct store *store;
    struct inspector *inspector;
    pthread_t thread;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool has_work, is_hurried, stopping;
    int64_t woken_ms, round_ended_ms;
};

struct round {
    ARRAY(struct naming) namings;
    ARRAY(struct buffer) strings; /* The memory that holds the strings of the namings' frames. */
    size_t location_count;
    bool leaves_work;
};

static void naming_deinit(struct naming *naming)
{
    ARRAY_FREE(naming->locations);
    ARRAY_FREE(naming->frames);
}

static void round_deinit(struct round *round)
{
    ARRAY_EACH (naming, round->namings)
        naming_deinit(naming);
    ARRAY_FREE(round->namings);
    ARRAY_EACH (strings, round->strings)
        buffer_deinit(strings);
    ARRAY_FREE(round->strings);
}

/* Names the locations of one binary after another, and collects the results in `round`. It stops
 * when each binary has had a turn, or when the round reaches its limit of size or time. */
static bool fill_round(struct namer *namer, struct round *round, struct error *err)
{
    int64_t deadline_ms = clock_monotonic_ms() + ROUND_MS;
    do {
        SCOPED(naming) naming = {0};
        if (!store_next_unnamed(namer->store, LOCATIONS_PER_BINARY, &naming, err))
            return false;
        if (naming.locations.count == 0)
            return true;
        ARRAY_EACH (earlier, round->namings)
            if (earlier->binary_row == naming.binary_row)
                return true;
        if (!inspector_name(namer->inspector, &naming, err))
            return false;
        round->location_count += naming.locations.count;
        round->leaves_work |= naming.locations.count == LOCATIONS_PER_BINARY;
        ARRAY_PUSH(round->strings, inspector_take_strings(namer->inspector));
        ARRAY_PUSH(round->namings, naming);
        naming = (struct naming){0};
    } while (round->location_count < LOCATIONS_PER_ROUND &&
             round->namings.count < BINARIES_PER_ROUND && clock_monotonic_ms() < deadline_ms);
    round->leaves_work = true;
    return true;
}

static bool name_round(struct namer *namer, struct error *err)
{
    SCOPED(round) round = {0};
    if (!fill_round(namer, &round, err))
        return false;
    if (round.namings.count == 0)
        return true;
    struct store_job job = {.kind = STORE_JOB_NAMES,
                            .naming = round.namings.items,
                            .naming_count = round.namings.count};
    if (store_run(namer->store, &job) == STORE_FAILED)
        return error_set(err, ERROR_SYSTEM, "the database did not take the names");
    HOLD_LOCK(&namer->mutex);
    /* Run another round, because the store discards the names of a binary whose files changed. */
    namer->has_work = true;
    namer->round_ended_ms = round.leaves_work ? 0 : clock_monotonic_ms();
    return true;
}

/* Waits until it is time to name more locations. If the last attempt failed, backoff_ms is not 0
 * and `failure` says why. Returns false if the namer is stopping. */
static bool await_work(struct namer *namer, int64_t backoff_ms, const struct error *failure)
{
    HOLD_LOCK(&namer->mutex);
    if (backoff_ms > 0 && !namer->stopping) {
        log_warning("naming frames: %s; trying again in %g s", failure->text,
                    (double)backoff_ms / 1000);
        int64_t deadline_ms = clock_monotonic_ms() + backoff_ms;
        while (!namer->stopping && thread_wait_until(&namer->changed, &namer->mutex, deadline_ms))
            continue;
        namer->has_work = true;
    }
    while (!namer->has_work && !namer->stopping)
        pthread_cond_wait(&namer->changed, &namer->mutex);
    while (!namer->stopping && !namer->is_hurried) {
        int64_t due_ms = MIN(namer->woken_ms + QUIET_MS, namer->round_ended_ms + MAX_DELAY_MS);
        if (clock_monotonic_ms() >= due_ms)
            break;
        thread_wait_until(&namer->changed, &namer->mutex, due_ms);
    }
    namer->has_work = false;
    return !namer->stopping;
}

static void *run(void *argument)
{
    struct namer *namer = argument;
    struct error err = {0};
    for (int64_t backoff_ms = 0; await_work(namer, backoff_ms, &err);) {
        if (name_round(namer, &err))
            backoff_ms = 0;
        else
            backoff_ms = MIN(MAX(2 * backoff_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
    }
    return NULL;
}

struct namer *namer_create(struct store *store, const char *files_dir, companion_finder *find,
                           void *context)
{
    struct namer *namer = NEW(struct namer);
    *namer = (struct namer){.store = store, .has_work = true, .mutex = PTHREAD_MUTEX_INITIALIZER};
    pthread_cond_init(&namer->changed, NULL);
    namer->inspector = inspector_create(files_dir, TIMEOUT_MS);
    inspector_set_finder(namer->inspector, find, context);
    namer->thread = thread_start("namer", run, namer);
    return namer;
}

static void set_flag(struct namer *namer, bool *flag)
{
    HOLD_LOCK(&namer->mutex);
    *flag = true;
    pthread_cond_signal(&namer->changed);
}

void namer_destroy(struct namer *namer)
{
    if (!namer)
        return;
    set_flag(namer, &namer->stopping);
    inspector_cancel(namer->inspector);
    pthread_join(namer->thread, NULL);
    inspector_destroy(namer->inspector);
    pthread_cond_destroy(&namer->changed);
    free(namer);
}

void namer_wake(struct namer *namer)
{
    HOLD_LOCK(&namer->mutex);
    namer->has_work = true;
    namer->woken_ms = clock_monotonic_ms();
    pthread_cond_signal(&namer->changed);
}

void namer_hurry(struct namer *namer)
{
    set_flag(namer, &namer->is_hurried);
}
