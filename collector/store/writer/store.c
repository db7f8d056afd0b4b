/* The store's job queue, and the writer thread that empties it.
 *
 * The writer takes a job, begins a transaction, and applies further jobs until the queue is empty
 * or the transaction has become large or old. Many jobs thus share one fsync. After the commit it
 * publishes the progress counters, and only then reports each job's outcome. If one job's data
 * makes the transaction fail, the writer runs each job again in a transaction of its own.
 *
 * Between these transactions the writer updates the summary (summary/summary.h) and does the upkeep
 * (upkeep/upkeep.h), so nothing else ever writes to the database. The functions that read committed
 * data use a second, read-only connection, and do not wait for the writer. */
#include "collector/store/store.h"

#include <errno.h>
#include <semaphore.h>
#include <unistd.h>

#include "collector/store/migrate/migrate.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"
#include "collector/store/tables/binary_lookup.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/forwarding_table.h"
#include "collector/store/tables/frame_table.h"
#include "collector/store/tables/imported_parts.h"
#include "collector/store/tables/live_batch.h"
#include "collector/store/tables/receipts.h"
#include "collector/store/tables/sample_writer.h"
#include "collector/store/upkeep/damage.h"
#include "collector/store/upkeep/reserve.h"
#include "collector/store/upkeep/upkeep.h"
#include "collector/store/writer/held_jobs.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    /* A transaction collects jobs until this long after the last commit, to share an fsync. */
    COMMIT_GAP_MS = 25,
    MAX_TRANSACTION_MS = 1000,
    /* Merging and deleting old data may take this many times as long as the jobs just before it,
     * because a row is written once but is moved by each rollup and then deleted. */
    UPKEEP_SHARE = 3,
    MAX_UPKEEP_MS = UPKEEP_SHARE * MAX_TRANSACTION_MS,
    MAX_FINISHING_MS = 30000, /* A service manager soon kills a collector that does not stop. */
    REPEAT_ERROR_MS = 10000,
    LONG_LOCK_MS = 15000, /* Another program's lock is not expected to end after this long. */
    GUARD_GAP_MS = 1000,  /* An idle writer looks at the clock and the disk this often. */
};

struct store {
    struct store_settings settings;
    struct wire_uuid uuid;
    int lock_fd;
    pthread_t thread;

    pthread_mutex_t queue_lock; /* Guards this group of fields. */
    pthread_cond_t job_queued;
    struct store_job *first_job, **last_link;
    bool stopping;
    _Atomic bool has_stopped_holding;    /* It is also read without the lock. */
    struct store_upkeep *upkeep_request; /* Set by store_start_upkeep, and taken by the writer. */
    struct store_progress progress;

    struct guards guards; /* Other threads use only the clock and the warnings. */
    _Atomic uint64_t heartbeats;

    /* Only the writer thread uses these. */
    struct db db;
    struct sample_writer samples;
    struct summary *summary;
    struct upkeep *upkeep;
    struct held_jobs held;
    ARRAY(struct store_job *) applied; /* The jobs in the open transaction. */
    bool files_changed;                /* The open transaction has changed the files of a binary. */
    int64_t committed_ms, error_logged_ms;
    struct error logged_error;
    int64_t locked_since_ms; /* When a job first failed on a lock since the last commit, or 0. */

    pthread_mutex_t reader_lock; /* Guards this group of fields. */
    struct db reader;
    int64_t last_named_row;
};

/* A job that store_run is waiting for. */
struct awaited_job {
    struct store_job job;
    sem_t finished;
};

static void finish_awaited(struct store_job *job, enum store_outcome outcome)
{
    (void)outcome;
    sem_post(&CONTAINER_OF(job, struct awaited_job, job)->finished);
}

/* Stores the part of the job's batch that is not stored yet. is_repeated says that the batch's id
 * has been received before. */
static enum store_outcome add_batch(struct store *store, struct store_job *job, bool is_repeated)
{
    if (job->batch->imported) {
        SCOPED(unseen) unseen = {0};
        if (!imported_parts_add(&store->db, &job->id, is_repeated, job->batch, &unseen))
            return STORE_DUPLICATE;
        sample_writer_add(&store->samples, &job->id.run, &unseen.batch);
        return STORE_DONE;
    }
    if (is_repeated)
        return STORE_DUPLICATE;
    job->surplus_samples = live_batch_add(&store->samples, &job->id.run, job->batch);
    return STORE_DONE;
}

static enum store_outcome apply(struct store *store, struct store_job *job)
{
    struct db *db = &store->db;
    switch (job->kind) {
    case STORE_JOB_SAMPLES:
        return add_batch(store, job, !receipts_add(db, &job->id));
    case STORE_JOB_PARK:
        return receipts_park(db, &job->id, job->batch) ? STORE_DONE : STORE_DUPLICATE;
    case STORE_JOB_UNPARK:
        if (!job->batch)
            receipts_count_as_lost(&store->samples, &job->id);
        if (!receipts_unpark(db, &job->id))
            return STORE_DUPLICATE;
        if (job->batch)
            return add_batch(store, job, false);
        break;
    case STORE_JOB_BINARY:
        store->files_changed |= binary_table_save(db, job->binary, job->force_renaming);
        break;
    case STORE_JOB_FORWARDING:
        forwarding_apply(db, job->forwarding);
        break;
    case STORE_JOB_COMPANION:
        binary_table_save_companion(db, job->reference);
        break;
    case STORE_JOB_NAMES:
        frame_table_rename(&store->samples.functions, &store->samples.blocks.log, job->naming,
                           job->naming_count);
        break;
    }
    return STORE_DONE;
}

/* Ends the open transaction. If it commits, store_progress then returns the new counts. */
static bool end_transaction(struct store *store, struct error *err)
{
    struct db *db = &store->db;
    struct pending_work pending = {0};
    if (store->settings.tracks_naming)
        database_count_pending(db, &pending);
    else
        database_count_unsent(db, &pending);
    AUTO_FREE char *send_error = pending.failing_sends ? forwarding_copy_error(db) : NULL;
    store->heartbeats++;
    if (!db_end(db, err))
        return false;
    if (send_error)
        warnings_set(&store->guards.warnings, WARNING_FORWARDING,
                     "forwarding to ClickHouse is failing: %s", send_error);
    else
        warnings_clear(&store->guards.warnings, WARNING_FORWARDING);
    HOLD_LOCK(&store->queue_lock);
    store->progress = (struct store_progress){
        .is_naming = pending.unnamed_binaries + pending.binaries_to_look_up > 0,
        .is_forwarding_failing = pending.failing_sends,
        .unsent_parts = pending.unsent_parts,
        .dropped_unsent_samples = pending.dropped_unsent_samples,
    };
    return true;
}

/* Commits, or rolls back after a failure. Sets *has_unnamed if locations now need function
 * names. */
static bool commit(struct store *store, bool *has_unnamed, struct error *err)
{
    bool new_work = sample_writer_flush(&store->samples) || store->files_changed;
    store->files_changed = false;
    new_work = new_work && frame_table_has_unnamed(&store->db);
    if (!end_transaction(store, err)) {
        sample_writer_forget(&store->samples);
        return false;
    }
    write_guard_note_commit(&store->guards.write);
    store->locked_since_ms = 0;
    *has_unnamed |= new_work;
    return true;
}

/* Logs the error unless it was logged recently, because a full disk fails every transaction. */
static void log_write_failure(struct store *store, const struct error *err)
{
    write_guard_note_failure(&store->guards.write, err);
    if (store->upkeep)
        upkeep_note_failure(store->upkeep, err);
    int64_t now_ms = clock_monotonic_ms();
    if (strcmp(err->text, store->logged_error.text) == 0 &&
        now_ms - store->error_logged_ms < REPEAT_ERROR_MS)
        return;
    store->logged_error = *err;
    store->error_logged_ms = now_ms;
    log_error("writing %s: %s", sqlite3_db_filename(store->db.handle, "main"), err->text);
}

static enum store_outcome run_alone(struct store *store, struct store_job *job, bool *has_unnamed)
{
    struct error err;
    DB_RUN(&store->db, "BEGIN IMMEDIATE");
    enum store_outcome outcome = apply(store, job);
    if (commit(store, has_unnamed, &err))
        return outcome;
    log_write_failure(store, &err);
    return STORE_FAILED;
}

static void report_failed_jobs(struct store *store, const struct error *err)
{
    if (!store->settings.on_failure)
        return;
    if (err->kind == ERROR_BUSY) {
        store->locked_since_ms = store->locked_since_ms ?: clock_monotonic_ms();
        if (clock_monotonic_ms() - store->locked_since_ms < LONG_LOCK_MS)
            return;
        sqlite3_busy_timeout(store->db.handle, 0); /* Or each queued job would wait in turn. */
    }
    ARRAY_EACH (job, store->applied)
        if ((*job)->outcome == STORE_FAILED)
            store->settings.on_failure(store->settings.context);
}

static void finish_transaction(struct store *store)
{
    struct error err;
    bool has_unnamed = false;
    if (!commit(store, &has_unnamed, &err)) {
        /* If the data of one job caused the failure, the other jobs can still succeed alone. */
        bool retry_alone = err.kind == ERROR_INPUT && store->applied.count > 1;
        if (!retry_alone || err.errno_value == EUCLEAN)
            log_write_failure(store, &err);
        retry_alone |= err.errno_value == EUCLEAN && damage_bypass_indexes(&store->db);
        ARRAY_EACH (job, store->applied)
            (*job)->outcome = retry_alone ? run_alone(store, *job, &has_unnamed) : STORE_FAILED;
        report_failed_jobs(store, &err);
    }
    store->committed_ms = clock_monotonic_ms();

    if (has_unnamed && store->settings.on_unnamed)
        store->settings.on_unnamed(store->settings.context);
    ARRAY_EACH (job, store->applied)
        (*job)->done(*job, (*job)->outcome);
    store->applied.count = 0;
}

/* Waits for the next job. Returns NULL if the queue is empty at the deadline, or if it is empty and
 * the writer has been told to stop, to start the upkeep or to release the jobs that it holds. */
static struct store_job *take_job(struct store *store, int64_t deadline_ms)
{
    HOLD_LOCK(&store->queue_lock);
    while (!store->first_job && !store->stopping && !store->upkeep_request &&
           !(store->has_stopped_holding && store->held.list.count > 0))
        if (!thread_wait_until(&store->job_queued, &store->queue_lock, deadline_ms))
            break;
    struct store_job *job = store->first_job;
    store->first_job = job ? job->next : NULL;
    if (!store->first_job)
        store->last_link = &store->first_job;
    return job;
}

static bool has_overdue_jobs(const struct store *store)
{
    return store->held.list.count > 0 &&
           (store->has_stopped_holding || held_jobs_due_ms(&store->held) <= clock_monotonic_ms());
}

/* Applies a job, and then the held jobs that were waiting for it. */
static void apply_and_release(struct store *store, struct store_job *job)
{
    bool has_samples = job->kind == STORE_JOB_SAMPLES || job->kind == STORE_JOB_UNPARK;
    const struct sample_batch *batch = has_samples ? job->batch : NULL;
    for (; job; job = batch ? held_jobs_after(&store->held, &store->db, batch) : NULL) {
        job->outcome = apply(store, job);
        ARRAY_PUSH(store->applied, job);
    }
}

static void apply_overdue(struct store *store)
{
    while (has_overdue_jobs(store))
        apply_and_release(store, held_jobs_release_next(&store->held));
}

/* Runs the job, which may be NULL, and the jobs that follow it, in one transaction. */
static void run_jobs(struct store *store, struct store_job *job)
{
    int64_t deadline_ms = clock_monotonic_ms() + MAX_TRANSACTION_MS;
    int64_t linger_until_ms = store->committed_ms + COMMIT_GAP_MS;
    DB_RUN(&store->db, "BEGIN IMMEDIATE");
    apply_overdue(store);
    for (; job; job = take_job(store, linger_until_ms)) {
        bool is_held = job->done != finish_awaited && held_jobs_take(&store->held, &store->db, job);
        if (!is_held)
            apply_and_release(store, job);
        apply_overdue(store);
        if (job->done == finish_awaited || sample_writer_is_full(&store->samples) ||
            clock_monotonic_ms() >= deadline_ms)
            break;
        /* Commit soon, since batches may be waiting for this binary in order to be unwound. */
        if (job->kind == STORE_JOB_BINARY)
            linger_until_ms = 0;
    }
    finish_transaction(store);
}

static bool count_progress(struct store *store, struct error *err)
{
    DB_RUN(&store->db, "BEGIN");
    return end_transaction(store, err);
}

/* Takes a step of the summary, if one is due. */
static void run_summary(struct store *store)
{
    struct error err;
    if (summary_due_ms(store->summary) > clock_monotonic_ms() || summary_step(store->summary, &err))
        return;
    if (err.errno_value != ENOSPC || !store->upkeep ||
        !upkeep_summarize_with_reserve(store->upkeep, store->summary, &err))
        log_write_failure(store, &err);
}

/* Merges or deletes old data if that is due: one step, and more until allowed_ms has passed. */
static void run_upkeep(struct store *store, int64_t allowed_ms)
{
    int64_t deadline_ms = clock_monotonic_ms() + MIN(allowed_ms, MAX_UPKEEP_MS);
    while (store->upkeep && upkeep_due_ms(store->upkeep) <= clock_monotonic_ms()) {
        struct error err;
        /* store->progress is refreshed, because the step may have deleted unsent samples. */
        if (!upkeep_step(store->upkeep, &err) || !count_progress(store, &err))
            log_write_failure(store, &err);
        summary_look_for_work(store->summary);
        run_summary(store);
        if (clock_monotonic_ms() >= deadline_ms)
            break;
    }
}

/* Acts on a call to store_start_upkeep, if any. Returns false when the writer should exit. */
static bool take_requests(struct store *store)
{
    pthread_mutex_lock(&store->queue_lock);
    AUTO_FREE struct store_upkeep *request = TAKE(store->upkeep_request);
    bool goes_on = store->first_job || store->held.list.count > 0 || !store->stopping;
    pthread_mutex_unlock(&store->queue_lock);
    if (request)
        store->upkeep =
            upkeep_create(&store->samples, store->settings.data_dir, request, &store->guards);
    return goes_on;
}

/* Returns when the writer must wake up even if no job arrives. */
static int64_t next_due_ms(const struct store *store)
{
    int64_t due_ms = store->guards.wal.due_ms ?: clock_monotonic_ms() + GUARD_GAP_MS;
    due_ms = MIN(due_ms, summary_due_ms(store->summary));
    due_ms = MIN(due_ms, held_jobs_due_ms(&store->held));
    return store->upkeep ? MIN(due_ms, upkeep_due_ms(store->upkeep)) : due_ms;
}

/* Leaves the database quick to read, and shrinks the file by the few pages that the log of changes
 * and rewritten rows have left free. */
static void tidy_up(struct store *store)
{
    struct error ignored; /* Neither is needed. */
    DB_RUN(&store->db, "BEGIN IMMEDIATE");
    stack_table_pack_newest(store->samples.stacks);
    DB_RUN(&store->db, "PRAGMA incremental_vacuum(1024)");
    db_end(&store->db, &ignored);
}

static void *run_writer(void *argument)
{
    struct store *store = argument;
    while (take_requests(store)) {
        store->heartbeats++;
        write_guard_tend(&store->guards.write);
        wal_guard_tend(&store->guards.wal);
        if (store->upkeep)
            upkeep_tend(store->upkeep);
        struct store_job *job = take_job(store, next_due_ms(store));
        int64_t start_ms = clock_monotonic_ms();
        if (job || has_overdue_jobs(store)) {
            run_jobs(store, job);
            summary_look_for_work(store->summary);
        }
        run_summary(store);
        run_upkeep(store, (clock_monotonic_ms() - start_ms) * UPKEEP_SHARE);
    }
    struct error err;
    if (!summary_finish_by(store->summary, clock_monotonic_ms() + MAX_FINISHING_MS, &err))
        log_write_failure(store, &err);
    else if (summary_due_ms(store->summary) != INT64_MAX)
        log_warning("the hot_ views are still being updated; the next start will finish that");
    else
        tidy_up(store);
    return NULL;
}

void store_submit(struct store *store, struct store_job *job)
{
    job->next = NULL;
    HOLD_LOCK(&store->queue_lock);
    *store->last_link = job;
    store->last_link = &job->next;
    pthread_cond_signal(&store->job_queued);
}

void store_stop_holding(struct store *store)
{
    HOLD_LOCK(&store->queue_lock);
    store->has_stopped_holding = true;
    pthread_cond_signal(&store->job_queued);
}

enum store_outcome store_run(struct store *store, struct store_job *job)
{
    struct awaited_job awaited = {.job = *job};
    awaited.job.done = finish_awaited;
    sem_init(&awaited.finished, 0, 0);
    store_submit(store, &awaited.job);
    TEMP_FAILURE_RETRY(sem_wait(&awaited.finished));
    sem_destroy(&awaited.finished);
    return awaited.job.outcome;
}

static bool open_database(struct store *store, const char *data_dir, struct error *err)
{
    store->db.handle = database_open_writer(data_dir, err);
    if (!store->db.handle && err->errno_value == ENOSPC && reserve_delete(data_dir))
        store->db.handle = database_open_writer(data_dir, err);
    if (!store->db.handle || !migrate_database(store->db.handle, err))
        return false;
    store->reader.handle = database_open_reader(data_dir, err);
    if (!store->reader.handle)
        return false;

    DB_RUN(&store->db, "BEGIN");
    sqlite3_stmt *query = DB_QUERY(&store->db, "SELECT id FROM _store WHERE length(id) = 16");
    while (db_step(&store->db, query))
        memcpy(store->uuid.bytes, sqlite3_column_blob(query, 0), sizeof(store->uuid.bytes));
    sample_writer_init(&store->samples, &store->db, store->settings.resolution_s);
    if (!end_transaction(store, err))
        return error_wrap(err, "reading the database in %s", data_dir);
    store->summary = summary_create(&store->samples);

    /* A damaged page among the old stacks must not keep new samples from being stored. */
    DB_RUN(&store->db, "BEGIN");
    stack_table_warm(store->samples.stacks);
    if (!db_end(&store->db, err))
        log_warning("reading the stacks in %s: %s", data_dir, err->text);
    return true;
}

static void free_store(struct store *store)
{
    upkeep_destroy(store->upkeep);
    summary_destroy(store->summary);
    sample_writer_deinit(&store->samples);
    ARRAY_FREE(store->applied);
    ARRAY_FREE(store->held.list);
    /* The writing connection closes last, which makes SQLite checkpoint the write-ahead log. */
    db_deinit(&store->reader);
    db_deinit(&store->db);
    wal_guard_deinit(&store->guards.wal);
    file_close(&store->lock_fd);
    free(store->upkeep_request);
    free(store);
}

struct store *store_create(const struct store_settings *settings, struct error *err)
{
    /* SQLite's memory statistics take a lock for every allocation. Turning them off works only
     * before the process first uses SQLite, and fails harmlessly after that. */
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    struct store *store = NEW(struct store);
    *store = (struct store){
        .settings = *settings,
        .lock_fd = lock_file_take(settings->data_dir, err),
        .queue_lock = PTHREAD_MUTEX_INITIALIZER,
        .job_queued = PTHREAD_COND_INITIALIZER,
        .last_link = &store->first_job,
        .reader_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    struct guards *guards = &store->guards;
    if (store->lock_fd >= 0)
        warnings_init(&guards->warnings, store->lock_fd);
    if (store->lock_fd < 0 || !open_database(store, settings->data_dir, err)) {
        free_store(store);
        return NULL;
    }
    guards->write = (struct write_guard){&store->db, &guards->warnings, &guards->wal};
    wal_guard_init(&guards->wal, store->db.handle, store->lock_fd, &guards->warnings);
    clock_guard_init(&guards->clock, &store->db, settings->clock_wait_ms);
    store->thread = thread_start("store", run_writer, store);
    return store;
}

void store_destroy(struct store *store)
{
    if (!store)
        return;
    pthread_mutex_lock(&store->queue_lock);
    store->stopping = true;
    store->has_stopped_holding = true;
    pthread_cond_signal(&store->job_queued);
    pthread_mutex_unlock(&store->queue_lock);
    pthread_join(store->thread, NULL);
    free_store(store);
}

void store_start_upkeep(struct store *store, const struct store_upkeep *upkeep)
{
    HOLD_LOCK(&store->queue_lock);
    store->upkeep_request = memory_copy(upkeep, sizeof *upkeep);
    pthread_cond_signal(&store->job_queued);
}

struct wire_uuid store_uuid(const struct store *store)
{
    return store->uuid;
}

int64_t store_now(struct store *store)
{
    return clock_guard_now(&store->guards.clock);
}

int64_t store_date_batch(struct store *store, int64_t *skew_ms)
{
    return clock_guard_date_batch(&store->guards.clock, skew_ms);
}

struct store_progress store_progress(struct store *store)
{
    HOLD_LOCK(&store->queue_lock);
    return store->progress;
}

struct warnings *store_warnings(struct store *store)
{
    return &store->guards.warnings;
}

uint64_t store_heartbeats(const struct store *store)
{
    return store->heartbeats;
}

bool store_load_binary(struct store *store, const struct binary_id *id,
                       struct stored_binary *binary, struct error *err)
{
    HOLD_LOCK(&store->reader_lock);
    DB_RUN(&store->reader, "BEGIN");
    binary_lookup_load(&store->reader, id, binary);
    return db_end(&store->reader, err) || error_wrap(err, "reading the record of a binary");
}

bool store_list_binaries(struct store *store, const struct binary_query *query, binary_list *list,
                         struct error *err)
{
    HOLD_LOCK(&store->reader_lock);
    DB_RUN(&store->reader, "BEGIN");
    binary_lookup_list(&store->reader, query, list);
    return db_end(&store->reader, err) || error_wrap(err, "reading the list of binaries");
}

bool store_binary_figure(struct store *store, enum binary_figure figure, int64_t *value,
                         struct error *err)
{
    HOLD_LOCK(&store->reader_lock);
    DB_RUN(&store->reader, "BEGIN");
    *value = binary_lookup_figure(&store->reader, figure);
    return db_end(&store->reader, err) || error_wrap(err, "reading the list of binaries");
}

bool store_each_parked(struct store *store, void (*visit)(void *, const struct batch_id *),
                       void *context, struct error *err)
{
    HOLD_LOCK(&store->reader_lock);
    DB_RUN(&store->reader, "BEGIN");
    receipts_each_parked(&store->reader, visit, context);
    return db_end(&store->reader, err) || error_wrap(err, "reading the list of parked batches");
}

bool store_next_unnamed(struct store *store, size_t limit, struct naming *naming, struct error *err)
{
    HOLD_LOCK(&store->reader_lock);
    DB_RUN(&store->reader, "BEGIN");
    frame_table_next_unnamed(&store->reader, store->last_named_row, limit, naming);
    store->last_named_row = naming->binary_row;
    return db_end(&store->reader, err) || error_wrap(err, "looking for locations to name");
}
