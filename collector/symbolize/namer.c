#include "collector/symbolize/namer.h"

#include "collector/inspect/inspector.h"
#include "collector/store/store.h"
#include "shared/clock.h"
#include "shared/log.h"
#include "shared/thread.h"

enum {
    LOCATIONS_PER_ROUND = 4096,
    TIMEOUT_MS = 120000, /* Inflating and indexing a gigabyte of DWARF must fit. */
    FIRST_BACKOFF_MS = 250,
    MAX_BACKOFF_MS = 30000,
};

struct namer {
    struct store *store;
    struct inspector *inspector;
    struct naming naming;
    pthread_t thread;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool has_work, stopping;
};

/* Names one run of locations, and wakes the namer again if there was one. */
static bool name_round(struct namer *namer, struct error *err)
{
    struct naming *naming = &namer->naming;
    if (!store_next_unnamed(namer->store, LOCATIONS_PER_ROUND, naming, err))
        return false;
    if (naming->locations.count == 0)
        return true;
    if (!inspector_name(namer->inspector, naming, err))
        return false;
    struct store_job job = {.kind = STORE_JOB_NAMES, .naming = naming};
    if (store_run(namer->store, &job) == STORE_FAILED)
        return error_set(err, ERROR_SYSTEM, "the database did not take the names");
    namer_wake(namer);
    return true;
}

/* False when the namer is to stop. */
static bool await_work(struct namer *namer)
{
    HOLD_LOCK(&namer->mutex);
    while (!namer->has_work && !namer->stopping)
        pthread_cond_wait(&namer->changed, &namer->mutex);
    namer->has_work = false;
    return !namer->stopping;
}

static void back_off(struct namer *namer, int64_t delay_ms, const struct error *cause)
{
    HOLD_LOCK(&namer->mutex);
    if (namer->stopping)
        return;
    log_warning("naming frames: %s; trying again in %g s", cause->text, (double)delay_ms / 1000);
    int64_t deadline_ms = clock_monotonic_ms() + delay_ms;
    while (!namer->stopping && thread_wait_until(&namer->changed, &namer->mutex, deadline_ms))
        continue;
    namer->has_work = true;
}

static void *run(void *argument)
{
    struct namer *namer = argument;
    int64_t backoff_ms = FIRST_BACKOFF_MS;
    while (await_work(namer)) {
        struct error err = {0};
        if (name_round(namer, &err)) {
            backoff_ms = FIRST_BACKOFF_MS;
        } else {
            back_off(namer, backoff_ms, &err);
            backoff_ms = MIN(backoff_ms * 2, MAX_BACKOFF_MS);
        }
    }
    return NULL;
}

struct namer *namer_create(struct store *store, const char *files_dir, companion_finder *find,
                           void *context)
{
    struct namer *namer = NEW(struct namer);
    namer->store = store;
    namer->inspector = inspector_create(files_dir, TIMEOUT_MS);
    inspector_set_finder(namer->inspector, find, context);
    namer->has_work = true;
    pthread_mutex_init(&namer->mutex, NULL);
    pthread_cond_init(&namer->changed, NULL);
    namer->thread = thread_start("namer", run, namer);
    return namer;
}

static void raise_flag(struct namer *namer, bool *flag)
{
    HOLD_LOCK(&namer->mutex);
    *flag = true;
    pthread_cond_signal(&namer->changed);
}

void namer_destroy(struct namer *namer)
{
    if (!namer)
        return;
    raise_flag(namer, &namer->stopping);
    inspector_cancel(namer->inspector);
    pthread_join(namer->thread, NULL);
    inspector_destroy(namer->inspector);
    ARRAY_FREE(namer->naming.locations);
    ARRAY_FREE(namer->naming.frames);
    pthread_cond_destroy(&namer->changed);
    pthread_mutex_destroy(&namer->mutex);
    free(namer);
}

void namer_wake(struct namer *namer)
{
    raise_flag(namer, &namer->has_work);
}
