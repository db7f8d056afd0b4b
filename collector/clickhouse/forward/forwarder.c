/* An insert that fails may have reached some shards or all, and plain ClickHouse tables cannot
 * tell a repeat. So the rows that add up carry the id of their attempt, which the store records
 * before they leave and clears when it moves its position. An attempt that is still recorded later
 * is listed in _voided, where queries see that its rows do not count, before they are sent again.
 */
#include "collector/clickhouse/forwarder.h"

#include <inttypes.h>
#include <sys/random.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/forward/parcel.h"
#include "collector/store/database.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    DEFAULT_INTERVAL_MS = 5000,
    MAX_INTERVAL_MS = 3600 * 1000,
    FIRST_RETRY_MS = 250,
    MAX_RETRY_MS = 10000,
    FAREWELL_MS = 5000,
    EXPIRY_INTERVAL_MS = 3600 * 1000,
    REPEAT_WARNING_MS = 10 * 60 * 1000,
};

const struct option_spec forwarder_options[] = {
    {"clickhouse", "URL", "also forward everything to this ClickHouse"},
    {"clickhouse-cluster", "NAME", "distribute its tables over this cluster"},
    {"clickhouse-retention", "TIME", "drop older days there (default: as --retention; none)"},
    {"clickhouse-interval", "TIME", "how often to forward (default: 5s)"},
    {0},
};

struct forwarder {
    struct forwarder_settings settings;
    struct store *store;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_stopping, has_stopped;
    atomic_bool is_cancelled;

    /* These belong to the thread. */
    struct db db;
    struct clickhouse client;
    struct parcel parcel;
    bool is_ready;    /* Every shard has answered and has the tables, since the last failure. */
    bool has_hosts;   /* It has delivered some since then. */
    int64_t retry_ms; /* 0 unless it is failing. */
    int64_t expire_at_ms, warn_at_ms;
};

bool forwarder_settings_read(struct forwarder_settings *settings, const struct options *options,
                             int64_t local_retention_s, struct error *err)
{
    bool keeps_all = strcmp(options_text(options, "clickhouse-retention", ""), "none") == 0;
    int64_t retention_ms = keeps_all ? 0 : local_retention_s * 1000;
    settings->cluster = options_text(options, "clickhouse-cluster", NULL);
    settings->interval_ms = DEFAULT_INTERVAL_MS;
    if (!clickhouse_address_read(&settings->address, options, err) ||
        (!keeps_all && !options_duration(options, "clickhouse-retention", &retention_ms, err)) ||
        !options_duration(options, "clickhouse-interval", &settings->interval_ms, err))
        return false;
    settings->retention_s = (retention_ms + 999) / 1000;
    if (settings->cluster && (!*settings->cluster || strpbrk(settings->cluster, "`\\")))
        return error_set(err, ERROR_USAGE,
                         "--clickhouse-cluster: give a name from system.clusters");
    if (settings->interval_ms > 0 && settings->interval_ms <= MAX_INTERVAL_MS)
        return true;
    error_set(err, ERROR_USAGE, "it must be from 1ms to 1h");
    return options_blame(options, "clickhouse-interval", err);
}

static bool tell_store(struct store *store, const struct forwarding_step *step, struct error *err)
{
    return store_run(store, &(struct store_job){STORE_JOB_FORWARDING, .forwarding = step}) ==
               STORE_DONE ||
           error_set(err, ERROR_SYSTEM, "the position of forwarding cannot be stored");
}

static void void_attempt(struct forwarder *forwarder, uint64_t attempt)
{
    SCOPED_BUFFER row = {0};
    row_put_32(&row, parcel_day(clock_wall_s()) + 1); /* It must outlast its rows. */
    row_put_64(&row, attempt);
    clickhouse_insert(&forwarder->client, "_voided (day, attempt)", &row);
}

/* No rows are sent until all shards answer, since each failed attempt leaves some behind. */
static bool get_ready(struct forwarder *forwarder, struct error *err)
{
    struct clickhouse *client = &forwarder->client;
    struct db *db = &forwarder->db;
    DB_RUN(db, "BEGIN");
    uint64_t attempt = (uint64_t)DB_RUN(db, "SELECT attempt FROM _forwarding");
    bool has_sent = DB_RUN(db, "SELECT sent_block > 0 FROM _forwarding");
    if (!db_end(db, err))
        return false;
    /* The file is read again, so that a new password needs no restart. */
    clickhouse_credentials_deinit(&client->credentials);
    if (!clickhouse_credentials_read(&client->credentials, client->address.credentials_path, err))
        return false;
    tables_migrate(client, forwarder->settings.cluster);
    if (attempt)
        void_attempt(forwarder, attempt);
    bool is_known =
        !has_sent ||
        clickhouse_number(client,
                          "SELECT store FROM `%s`._coverage WHERE store = %" PRIu64 " LIMIT 1",
                          client->database, forwarder->parcel.store);
    if (!clickhouse_check(client, err))
        return false;
    if (!is_known)
        log_info("ClickHouse has nothing from this collector, so all that is stored is sent again");
    return is_known ||
           tell_store(forwarder->store, &(struct forwarding_step){FORWARDING_RESET}, err);
}

static bool expire(struct forwarder *forwarder, struct error *err)
{
    int64_t retention_s = forwarder->settings.retention_s;
    if (!retention_s || clock_monotonic_ms() < forwarder->expire_at_ms)
        return true;
    /* A lack of the right to drop must not stop the forwarding. */
    forwarder->expire_at_ms = clock_monotonic_ms() + MIN(retention_s * 1000, EXPIRY_INTERVAL_MS);
    if (tables_expire(&forwarder->client, forwarder->settings.cluster,
                      clock_wall_s() - retention_s))
        parcel_forget(&forwarder->parcel);
    return clickhouse_check(&forwarder->client, err) || error_wrap(err, "dropping old days");
}

static bool send_parcel(struct forwarder *forwarder, struct error *err)
{
    struct parcel *parcel = &forwarder->parcel;
    struct forwarding_step attempt = {FORWARDING_ATTEMPT};
    if (getrandom(&attempt.attempt, sizeof attempt.attempt, 0) != sizeof attempt.attempt)
        return error_errno(err, "drawing an id");
    attempt.attempt |= 1;
    DB_RUN(&forwarder->db, "BEGIN");
    parcel_fill(parcel, attempt.attempt);
    bool has_news = parcel->done.names.count > 0 || forwarder->retry_ms ||
                    DB_RUN(&forwarder->db, "SELECT sent_block < ? OR attempt FROM _forwarding",
                           DB_INT(parcel->done.last_block));
    if (!db_end(&forwarder->db, err))
        return false;
    if (parcel_is_empty(parcel))
        return !has_news || tell_store(forwarder->store, &parcel->done, err);
    if (!tell_store(forwarder->store, &attempt, err))
        return false;
    for (size_t i = 0; i < PARCEL_TABLE_COUNT; i++)
        clickhouse_insert(&forwarder->client, parcel_tables[i], &parcel->rows[i]);
    forwarder->has_hosts |= parcel->rows[PARCEL_HOSTS].size > 0;
    return clickhouse_check(&forwarder->client, err) &&
           tell_store(forwarder->store, &parcel->done, err);
}

static void start_afresh(struct forwarder *forwarder)
{
    forwarder->is_ready = forwarder->has_hosts = false;
    parcel_forget(&forwarder->parcel);
}

static void note_failure(struct forwarder *forwarder, const struct error *err)
{
    start_afresh(forwarder);
    if (forwarder->is_cancelled)
        return;
    if (!forwarder->retry_ms || clock_monotonic_ms() >= forwarder->warn_at_ms) {
        log_warning("%s; samples are kept until they can be forwarded", err->text);
        forwarder->warn_at_ms = clock_monotonic_ms() + REPEAT_WARNING_MS;
    }
    forwarder->retry_ms =
        MIN(MAX(forwarder->retry_ms * 2, FIRST_RETRY_MS),
            MAX(MIN(forwarder->settings.interval_ms, MAX_RETRY_MS), FIRST_RETRY_MS));
    struct error ignored;
    tell_store(forwarder->store, &(struct forwarding_step){FORWARDING_FAILED, .error = err->text},
               &ignored);
}

/* If the database is emptied and another collector makes the tables again, no insert fails here. */
static void notice_emptying(struct forwarder *forwarder)
{
    struct clickhouse *client = &forwarder->client;
    if (!forwarder->has_hosts ||
        clickhouse_number(client, "SELECT store FROM `%s`._hosts WHERE store = %" PRIu64 " LIMIT 1",
                          client->database, forwarder->parcel.store))
        return;
    struct error ignored; /* If it lasts, get_ready meets it too. */
    clickhouse_check(client, &ignored);
    start_afresh(forwarder);
}

/* Returns how long to pause. */
static int64_t forward(struct forwarder *forwarder)
{
    struct error err;
    notice_emptying(forwarder);
    forwarder->is_ready = forwarder->is_ready || get_ready(forwarder, &err);
    if (!forwarder->is_ready || !send_parcel(forwarder, &err)) {
        note_failure(forwarder, &err);
        return forwarder->retry_ms;
    }
    if (forwarder->retry_ms)
        log_info("forwarding to ClickHouse works again");
    forwarder->retry_ms = 0;
    if (!expire(forwarder, &err) && !forwarder->is_cancelled)
        log_warning("%s", err.text);
    return forwarder->parcel.is_full ? 0 : forwarder->settings.interval_ms;
}

/* Returns whether it is asked to stop. */
static bool pause_for(struct forwarder *forwarder, int64_t pause_ms)
{
    HOLD_LOCK(&forwarder->lock);
    int64_t deadline_ms = clock_monotonic_ms() + pause_ms;
    while (!forwarder->is_stopping &&
           thread_wait_until(&forwarder->changed, &forwarder->lock, deadline_ms))
        continue;
    return forwarder->is_stopping;
}

static void *run_forwarder(void *argument)
{
    struct forwarder *forwarder = argument;
    while (!pause_for(forwarder, forward(forwarder)))
        continue;
    while (!forwarder->is_cancelled && forward(forwarder) == 0)
        continue;
    HOLD_LOCK(&forwarder->lock);
    forwarder->has_stopped = true;
    pthread_cond_broadcast(&forwarder->changed);
    return NULL;
}

static void release(struct forwarder *forwarder)
{
    parcel_deinit(&forwarder->parcel);
    clickhouse_deinit(&forwarder->client);
    db_deinit(&forwarder->db);
    free(forwarder);
}

struct forwarder *forwarder_create(const struct forwarder_settings *settings, struct store *store,
                                   const char *data_dir, struct error *err)
{
    struct forwarder *forwarder = NEW(struct forwarder);
    *forwarder = (struct forwarder){*settings, store, .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER};
    struct wire_uuid uuid = store_uuid(store);
    struct cursor id = cursor_over(uuid.bytes, sizeof uuid.bytes);
    parcel_init(&forwarder->parcel, &forwarder->db, cursor_u64(&id) >> 1 | 1);
    if (!clickhouse_init(&forwarder->client, &settings->address, err) ||
        !(forwarder->db.handle = database_open_reader(data_dir, err)) ||
        !tell_store(store, &(struct forwarding_step){FORWARDING_ON}, err)) {
        release(forwarder);
        return NULL;
    }
    forwarder->client.is_cancelled = &forwarder->is_cancelled;
    forwarder->thread = thread_start("forward", run_forwarder, forwarder);
    return forwarder;
}

void forwarder_destroy(struct forwarder *forwarder)
{
    if (!forwarder)
        return;
    {
        HOLD_LOCK(&forwarder->lock);
        forwarder->is_stopping = true;
        pthread_cond_broadcast(&forwarder->changed);
        int64_t deadline_ms = clock_monotonic_ms() + FAREWELL_MS;
        while (!forwarder->has_stopped &&
               thread_wait_until(&forwarder->changed, &forwarder->lock, deadline_ms))
            continue;
    }
    forwarder->is_cancelled = true;
    pthread_join(forwarder->thread, NULL);
    release(forwarder);
}
