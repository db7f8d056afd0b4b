/* The writer and the forwarder are watched from the event loop, which does not depend on the disk.
 * The other checks can block, so they have a thread. */
#include "collector/daemon/watchdog.h"

#include "collector/inspector/inspector.h"
#include "collector/store/directory.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    TICK_MS = 1000,
    /* Ticks are counted instead of time, so that a suspended collector does not seem stuck. */
    STUCK_TICKS = 20,
    MIN_CHECK_GAP_MS = 5000,
    CHECK_SHARE = 500, /* Looking for damage takes at most 1/500 of a core. */
};

struct watchdog {
    struct store *store;
    const struct forwarder *forwarder; /* May be NULL. */
    struct warnings *warnings;
    struct damage_check *damage;

    /* Only the event loop uses these. */
    struct event *tick;
    uint64_t heartbeats;
    unsigned silent_ticks;
    int64_t request_started_ms;
    unsigned unanswered_ticks;

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool is_stopping;
};

static void check_writer(struct watchdog *watchdog)
{
    uint64_t heartbeats = store_heartbeats(watchdog->store);
    watchdog->silent_ticks = heartbeats == watchdog->heartbeats ? watchdog->silent_ticks + 1 : 0;
    watchdog->heartbeats = heartbeats;
    if (watchdog->silent_ticks >= STUCK_TICKS)
        warnings_raise(watchdog->warnings, WARNING_WRITER_STUCK);
    else if (warnings_clear(watchdog->warnings, WARNING_WRITER_STUCK))
        log_info("the database's writer is working again");
}

/* The forwarder reports a request that fails, but waits for minutes before it gives one up. */
static void check_forwarder(struct watchdog *watchdog)
{
    int64_t started_ms = forwarder_request_started_ms(watchdog->forwarder);
    bool is_unanswered = started_ms && started_ms == watchdog->request_started_ms;
    watchdog->unanswered_ticks = is_unanswered ? watchdog->unanswered_ticks + 1 : 0;
    watchdog->request_started_ms = started_ms;
    if (watchdog->unanswered_ticks >= STUCK_TICKS)
        warnings_raise(watchdog->warnings, WARNING_FORWARDING_STUCK);
    else
        warnings_clear(watchdog->warnings, WARNING_FORWARDING_STUCK);
}

static void on_tick(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct watchdog *watchdog = context;
    check_writer(watchdog);
    if (watchdog->forwarder)
        check_forwarder(watchdog);
}

static void check_inspectors(struct watchdog *watchdog)
{
    struct error err;
    if (!inspector_can_start(&err))
        warnings_set(watchdog->warnings, WARNING_INSPECTORS,
                     "the inspectors cannot start, so agents have to keep their samples: %s",
                     err.text);
    else if (warnings_clear(watchdog->warnings, WARNING_INSPECTORS))
        log_info("the inspectors can start again");
}

/* Returns how many milliseconds to wait before the next check. */
static int64_t check_database(struct watchdog *watchdog)
{
    int64_t start_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    if (!warnings_has(watchdog->warnings, WARNING_DAMAGE) && damage_check_finds(watchdog->damage))
        warnings_raise(watchdog->warnings, WARNING_DAMAGE);
    int64_t spent_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;
    return MAX(spent_ns * CHECK_SHARE / NS_PER_MS, MIN_CHECK_GAP_MS);
}

/* Returns false if the thread must stop. */
static bool wait_for_tick(struct watchdog *watchdog)
{
    HOLD_LOCK(&watchdog->lock);
    int64_t deadline_ms = clock_monotonic_ms() + TICK_MS;
    while (!watchdog->is_stopping &&
           thread_wait_until(&watchdog->stopped, &watchdog->lock, deadline_ms))
        continue;
    return !watchdog->is_stopping;
}

static void *run_checks(void *argument)
{
    struct watchdog *watchdog = argument;
    int64_t check_at_ms = 0;
    do {
        check_inspectors(watchdog);
        if (clock_monotonic_ms() >= check_at_ms) {
            int64_t gap_ms = check_database(watchdog);
            check_at_ms = clock_monotonic_ms() + gap_ms;
        }
    } while (wait_for_tick(watchdog));
    return NULL;
}

struct watchdog *watchdog_create(struct event_base *base, struct store *store,
                                 const struct forwarder *forwarder, const char *data_dir,
                                 struct error *err)
{
    struct damage_check *damage = damage_check_create(data_dir, err);
    if (!damage)
        return NULL;
    struct watchdog *watchdog = NEW(struct watchdog);
    *watchdog = (struct watchdog){.store = store,
                                  .forwarder = forwarder,
                                  .warnings = store_warnings(store),
                                  .damage = damage,
                                  .tick = event_new(base, -1, EV_PERSIST, on_tick, watchdog),
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .stopped = PTHREAD_COND_INITIALIZER};
    struct timeval interval = clock_timeval(TICK_MS);
    event_add(watchdog->tick, &interval);
    watchdog->thread = thread_start("watchdog", run_checks, watchdog);
    return watchdog;
}

void watchdog_destroy(struct watchdog *watchdog)
{
    if (!watchdog)
        return;
    pthread_mutex_lock(&watchdog->lock);
    watchdog->is_stopping = true;
    pthread_cond_signal(&watchdog->stopped);
    pthread_mutex_unlock(&watchdog->lock);
    pthread_join(watchdog->thread, NULL);
    event_free(watchdog->tick);
    damage_check_destroy(watchdog->damage);
    free(watchdog);
}
