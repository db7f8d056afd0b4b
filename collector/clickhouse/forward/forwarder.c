/* The forwarder thread. At each interval it reads the next unsent rows from the store, inserts them
 * into ClickHouse, and tells the store to advance its position, which marks how much has been sent.
 *
 * Each sample must count once in ClickHouse. But a failed insert may have reached some of the
 * shards or all of them, and plain MergeTree tables cannot recognise a repeated row. Every row that
 * queries add up therefore carries the random id of the attempt that sent it. The store records
 * this id before the rows are sent, and clears it when the position advances. If the id is still
 * recorded after a failure or a restart, the forwarder inserts it into the table _voided before it
 * sends the rows again. Queries ignore the rows of a voided attempt. */
#include "collector/clickhouse/forwarder.h"

#include <inttypes.h>
#include <sys/random.h>

#include "collector/clickhouse/client/cluster.h"
#include "collector/clickhouse/client/settings.h"
#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/forward/insert_batch.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    DEFAULT_INTERVAL_MS = 5000,
    MAX_INTERVAL_MS = 3600 * 1000,
    FIRST_RETRY_MS = 250,
    MAX_RETRY_MS = 10000,
    SHUTDOWN_TIMEOUT_MS = 5000,
    EXPIRY_INTERVAL_MS = 3600 * 1000,
    MAX_EXPIRY_RETRY_MS = 60 * 1000,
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

    /* Only the forwarder thread uses these. */
    struct unsent_reader *reader;
    struct clickhouse client;
    struct insert_batch batch;
    bool has_tables;  /* The last migration found every shard responding, and with the tables. */
    bool is_ready;    /* Since the last failure, prepare_server has succeeded. */
    bool has_hosts;   /* Since the last failure, rows for _hosts have been sent. */
    int64_t retry_ms; /* The delay before the next retry, or 0 while forwarding works. */
    int64_t warn_at_ms;
    bool has_warned_of_replicas;
    int64_t expire_at_ms;
    int64_t expiry_retry_ms;   /* The delay before the next retry, or 0 while expiry works. */
    struct error expiry_error; /* It is valid while expiry fails. */
    bool is_status_stale;      /* The store has not been told the last outcome of expiry. */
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

static void warn_of_unchecked_replicas(struct forwarder *forwarder, struct cluster_shape shape)
{
    if (forwarder->client.failed || forwarder->has_warned_of_replicas ||
        shape.nodes == shape.shards || shape.has_visible_replicas)
        return;
    log_warning("this ClickHouse is too old for farstack to check the replicas of the cluster %s; "
                "reports miss samples if it has internal_replication, or if a replica was added "
                "later",
                forwarder->settings.cluster);
    forwarder->has_warned_of_replicas = true;
}

/* Prepares ClickHouse at startup and after each failure. It migrates the tables, tells queries to
 * ignore the rows of an unfinished insert, and has everything resent if ClickHouse has lost this
 * store's rows. It fails unless every shard responds, because an insert that fails on one shard
 * would leave useless rows on the others. */
static bool prepare_server(struct forwarder *forwarder, struct error *err)
{
    struct clickhouse *client = &forwarder->client;
    forwarder->has_tables = false;
    struct forwarding_position position = unsent_begin(forwarder->reader);
    if (!unsent_end(forwarder->reader, err))
        return false;
    /* The credentials are read again each time, so that a new password needs no restart. */
    clickhouse_credentials_deinit(&client->credentials);
    if (!clickhouse_credentials_read(&client->credentials, client->address.credentials_path, err))
        return false;
    clickhouse_pin_settings(client, CLICKHOUSE_WRITING);
    warn_of_unchecked_replicas(forwarder, tables_migrate(client, forwarder->settings.cluster));
    if (forwarder->settings.cluster)
        clickhouse_check_node_settings(client, CLICKHOUSE_WRITING);
    forwarder->has_tables = !client->failed;
    if (position.attempt) {
        SCOPED_BUFFER row = {0};
        /* The _voided row is dated tomorrow, so that it expires after the rows that it cancels. */
        row_put_32(&row, insert_day_of(clock_wall_s()) + 1);
        row_put_64(&row, position.attempt);
        clickhouse_insert(client, "_voided (day, attempt)", &row);
    }
    bool has_our_rows =
        position.last_block == 0 ||
        clickhouse_number(client,
                          "SELECT store FROM `%s`._coverage WHERE store = %" PRIu64 " LIMIT 1",
                          client->database, forwarder->batch.store_id);
    if (!clickhouse_check(client, err))
        return false;
    if (!has_our_rows)
        log_info("ClickHouse has nothing from this collector, so all that is stored is sent again");
    struct forwarding_update reset = {FORWARDING_RESET};
    return has_our_rows || store_update_forwarding(forwarder->store, &reset, err);
}

static bool drop_old_days(struct forwarder *forwarder, struct error *err)
{
    /* The store notices a jump of the clock, but a new collector may have a wrong clock from its
     * start. It must not destroy the history of the others, so the earlier clock counts. */
    int64_t server_now = (int64_t)clickhouse_number(&forwarder->client, "SELECT toUInt64(now())");
    int64_t now = store_now(forwarder->store);
    if (!forwarder->client.failed && now - server_now > CLICKHOUSE_DAY_S)
        log_warning("this machine's clock is %" PRId64 " hours ahead of ClickHouse's, so "
                    "--clickhouse-retention follows ClickHouse's; check both clocks",
                    (now - server_now) / CLICKHOUSE_HOUR_S);
    int64_t cutoff = MIN(now, server_now) - forwarder->settings.retention_s;
    if (!forwarder->client.failed)
        forwarder->batch.host_cutoff = tables_host_cutoff(cutoff);
    if (tables_expire(&forwarder->client, forwarder->settings.cluster, cutoff))
        insert_batch_forget(&forwarder->batch);
    return clickhouse_check(&forwarder->client, err) || error_wrap(err, "dropping old days");
}

/* Drops old days if that is due. A failure does not stop forwarding, but the status shows it until
 * an attempt succeeds. */
static void expire(struct forwarder *forwarder)
{
    int64_t retention_s = forwarder->settings.retention_s;
    if (!retention_s || clock_monotonic_ms() < forwarder->expire_at_ms)
        return;
    int64_t last_retry_ms = forwarder->expiry_retry_ms;
    struct error err;
    if (drop_old_days(forwarder, &err)) {
        if (last_retry_ms)
            log_info("dropping old days from ClickHouse works again");
        forwarder->expiry_retry_ms = 0;
    } else if (!forwarder->is_cancelled) {
        if (!last_retry_ms)
            log_warning("%s", err.text);
        forwarder->expiry_error = err;
        forwarder->expiry_retry_ms =
            MAX(MIN(last_retry_ms * 2, MAX_EXPIRY_RETRY_MS), FIRST_RETRY_MS);
    }
    forwarder->is_status_stale |= last_retry_ms || forwarder->expiry_retry_ms;
    int64_t delay_ms = forwarder->expiry_retry_ms ?: MIN(retention_s * 1000, EXPIRY_INTERVAL_MS);
    forwarder->expire_at_ms = clock_monotonic_ms() + delay_ms;
}

/* A cluster's layout and settings profiles can change at any time, and no insert would fail. */
static bool check_cluster(struct forwarder *forwarder, struct error *err)
{
    if (forwarder->settings.cluster) {
        cluster_check(&forwarder->client, forwarder->settings.cluster);
        clickhouse_check_node_settings(&forwarder->client, CLICKHOUSE_WRITING);
    }
    return clickhouse_check(&forwarder->client, err);
}

static bool send_batch(struct forwarder *forwarder, struct error *err)
{
    struct insert_batch *batch = &forwarder->batch;
    struct forwarding_update start = {.kind = FORWARDING_ATTEMPT};
    if (getrandom(&start.attempt, sizeof start.attempt, 0) != sizeof start.attempt)
        return error_errno(err, "drawing an id");
    start.attempt |= 1; /* The id must not be 0, which means that no insert is under way. */
    struct forwarding_position position = unsent_begin(forwarder->reader);
    insert_batch_fill(batch, forwarder->reader, position.last_block, start.attempt);
    if (!unsent_end(forwarder->reader, err))
        return false;
    batch->done.error = forwarder->expiry_retry_ms ? forwarder->expiry_error.text : NULL;

    if (insert_batch_bytes(batch) == 0) {
        /* Even with nothing to send, the store may have to skip empty blocks or clear an error. */
        bool advances = batch->done.last_block > position.last_block || batch->done.names.count > 0;
        bool has_failed = position.attempt || forwarder->retry_ms;
        if (!advances && !has_failed && !forwarder->is_status_stale)
            return true;
        return store_update_forwarding(forwarder->store, &batch->done, err);
    }
    if (!check_cluster(forwarder, err) || !store_update_forwarding(forwarder->store, &start, err))
        return false;
    for (size_t i = 0; i < INSERT_TABLE_COUNT; i++)
        clickhouse_insert(&forwarder->client, insert_tables[i], &batch->rows[i]);
    forwarder->has_hosts |= batch->rows[INSERT_HOSTS].size > 0;
    return clickhouse_check(&forwarder->client, err) &&
           store_update_forwarding(forwarder->store, &batch->done, err);
}

static void start_over(struct forwarder *forwarder)
{
    forwarder->is_ready = forwarder->has_hosts = false;
    insert_batch_forget(&forwarder->batch);
}

static void record_failure(struct forwarder *forwarder, const struct error *err)
{
    start_over(forwarder);
    if (forwarder->is_cancelled)
        return;
    if (!forwarder->retry_ms || clock_monotonic_ms() >= forwarder->warn_at_ms) {
        log_warning("%s; samples are kept until they can be forwarded", err->text);
        forwarder->warn_at_ms = clock_monotonic_ms() + REPEAT_WARNING_MS;
    }
    int64_t longest_ms = MIN(forwarder->settings.interval_ms, MAX_RETRY_MS);
    forwarder->retry_ms = MAX(MIN(forwarder->retry_ms * 2, longest_ms), FIRST_RETRY_MS);
    struct error ignored;
    struct forwarding_update failure = {FORWARDING_FAILED, .error = err->text};
    store_update_forwarding(forwarder->store, &failure, &ignored);
}

/* Starts over if this store's hosts have vanished from ClickHouse. If someone drops the database
 * and another collector creates the tables again, no insert fails, so only this check notices. */
static void check_for_data_loss(struct forwarder *forwarder)
{
    struct clickhouse *client = &forwarder->client;
    if (!forwarder->has_hosts ||
        clickhouse_number(client, "SELECT store FROM `%s`._hosts WHERE store = %" PRIu64 " LIMIT 1",
                          client->database, forwarder->batch.store_id))
        return;
    struct error ignored; /* If the failure persists, prepare_server reports it. */
    clickhouse_check(client, &ignored);
    start_over(forwarder);
}

/* Sends one insert batch. Returns how many milliseconds to wait before the next. */
static int64_t forward(struct forwarder *forwarder)
{
    struct error err;
    check_for_data_loss(forwarder);
    forwarder->is_ready = forwarder->is_ready || prepare_server(forwarder, &err);
    bool is_sent = forwarder->is_ready && send_batch(forwarder, &err);
    if (is_sent) {
        if (forwarder->retry_ms)
            log_info("forwarding to ClickHouse works again");
        forwarder->retry_ms = 0;
        forwarder->is_status_stale = false;
    } else {
        record_failure(forwarder, &err);
    }
    /* Inserts fail if ClickHouse's disk is full, and only dropping old days can end that. */
    if (forwarder->has_tables)
        expire(forwarder);
    if (!is_sent)
        return forwarder->retry_ms;
    if (forwarder->is_status_stale)
        return 0;
    return forwarder->batch.is_full ? 0 : forwarder->settings.interval_ms;
}

/* Waits until *flag is set or the time is up, and returns *flag. forwarder->lock guards *flag. */
static bool wait_for(struct forwarder *forwarder, const bool *flag, int64_t timeout_ms)
{
    HOLD_LOCK(&forwarder->lock);
    int64_t deadline_ms = clock_monotonic_ms() + timeout_ms;
    while (!*flag && thread_wait_until(&forwarder->changed, &forwarder->lock, deadline_ms))
        continue;
    return *flag;
}

static void set_flag(struct forwarder *forwarder, bool *flag)
{
    HOLD_LOCK(&forwarder->lock);
    *flag = true;
    pthread_cond_broadcast(&forwarder->changed);
}

static void *run_forwarder(void *argument)
{
    struct forwarder *forwarder = argument;
    while (!wait_for(forwarder, &forwarder->is_stopping, forward(forwarder)))
        continue;
    /* Send what is left, until forwarder_destroy runs out of time and cancels the requests. */
    forwarder->batch.binaries_due_ms = 0;
    while (!forwarder->is_cancelled && forward(forwarder) == 0)
        continue;
    set_flag(forwarder, &forwarder->has_stopped);
    return NULL;
}

static void free_forwarder(struct forwarder *forwarder)
{
    insert_batch_deinit(&forwarder->batch);
    clickhouse_deinit(&forwarder->client);
    unsent_reader_destroy(forwarder->reader);
    free(forwarder);
}

struct forwarder *forwarder_create(const struct forwarder_settings *settings, struct store *store,
                                   const char *data_dir, struct error *err)
{
    struct forwarder *forwarder = NEW(struct forwarder);
    *forwarder = (struct forwarder){.settings = *settings,
                                    .store = store,
                                    .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER};
    insert_batch_init(&forwarder->batch, store_uuid(store));
    forwarder->reader = unsent_reader_create(data_dir, err);
    if (!forwarder->reader || !clickhouse_init(&forwarder->client, &settings->address, err) ||
        !store_update_forwarding(store, &(struct forwarding_update){FORWARDING_ON}, err)) {
        free_forwarder(forwarder);
        return NULL;
    }
    forwarder->client.is_cancelled = &forwarder->is_cancelled;
    forwarder->thread = thread_start("forward", run_forwarder, forwarder);
    return forwarder;
}

int64_t forwarder_request_started_ms(const struct forwarder *forwarder)
{
    return forwarder->client.request_started_ms;
}

void forwarder_destroy(struct forwarder *forwarder)
{
    if (!forwarder)
        return;
    set_flag(forwarder, &forwarder->is_stopping);
    wait_for(forwarder, &forwarder->has_stopped, SHUTDOWN_TIMEOUT_MS);
    forwarder->is_cancelled = true;
    pthread_join(forwarder->thread, NULL);
    free_forwarder(forwarder);
}
