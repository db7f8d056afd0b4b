#include "collector/store/upkeep/upkeep.h"

#include <inttypes.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/tables/receipts.h"
#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/files.h"
#include "collector/store/upkeep/sweeper.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    MINUTE_MS = 60 * 1000,
    SHORT_PAUSE_MS = 1000,
    LONG_PAUSE_MS = 10000,
    SHORT_AGE_S = 3600,
    LOG_GAP_MS = 10000,
    /* After a sweep for unused rows, the next one waits this many times as long as the sweep
     * took. */
    SWEEP_SHARE = 50,
    QUICK_SWEEP_MS = 250,
    /* A slow sweep for unused rows waits until --max-size has deleted 1/16 of the time buckets. */
    UNSWEPT_SHARE = 16,
    /* A batch's id outlives the retention by this long, since an agent may still resend the
     * batch. */
    SPOOL_AGE_S = 30 * 86400,

    LOG_SHARE = 8,   /* The write-ahead log gets 1/8 of --max-size. */
    FREE_SHARE = 32, /* Free pages are kept for reuse while they are under 1/32 of the file. */
    MAX_LOG_BYTES = 64 * MIB,
};

struct tally {
    struct aging_dropped samples;
    struct dropped_binaries binaries;
};

struct upkeep {
    struct db *db;
    struct sample_writer *writer;
    struct store_upkeep settings;
    const char *data_dir;
    struct aging aging;
    struct upkeep_files files;
    int64_t started_ms, due_ms, pause_ms; /* pause_ms is the wait after an idle step. */

    int64_t log_bytes; /* The part of --max-size that is reserved for the write-ahead log. */
    /* A vacuum has shrunk the database, but the file shrinks only at the next checkpoint. */
    bool has_shrunk;

    struct sweeper sweeper;
    bool is_sweeping, has_garbage;
    uint64_t unswept_buckets; /* Time buckets deleted for --max-size since the last sweep. */
    /* When the next sweep for unused rows may start, and how long this one and the last have
     * run. */
    int64_t sweep_at_ms, sweeping_ms, last_sweep_ms;

    struct tally expired, evicted; /* What was deleted since the last log message. */
    int64_t log_at_ms, receipts_at_ms, warn_at_ms;
};

/* Scales SQLite's write-ahead log down to a small --max-size. */
static void limit_log(struct upkeep *upkeep, uint64_t max_bytes)
{
    upkeep->log_bytes = (int64_t)(max_bytes / LOG_SHARE);
    sqlite3_wal_autocheckpoint(upkeep->db->handle,
                               (int)(upkeep->log_bytes / 4 / DATABASE_PAGE_BYTES));
    AUTO_FREE char *sql = string_format("PRAGMA journal_size_limit = %" PRId64, upkeep->log_bytes);
    sqlite3_exec(upkeep->db->handle, sql, NULL, NULL, NULL);
}

struct upkeep *upkeep_create(struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings)
{
    const struct store_policy *policy = &settings->policy;
    bool has_short_age = (policy->rollup_count > 0 && policy->rollups[0].age_s < SHORT_AGE_S) ||
                         (policy->retention_s > 0 && policy->retention_s < SHORT_AGE_S);
    struct upkeep *upkeep = NEW(struct upkeep);
    *upkeep = (struct upkeep){
        .db = writer->db,
        .writer = writer,
        .settings = *settings,
        .data_dir = data_dir,
        .aging = {writer->db, writer},
        .sweeper = {writer->db, writer},
        .started_ms = clock_monotonic_ms(),
        .pause_ms = has_short_age || policy->max_bytes ? SHORT_PAUSE_MS : LONG_PAUSE_MS,
        .log_bytes = MAX_LOG_BYTES,
        .has_garbage = true, /* The previous collector may have left unused rows undeleted. */
    };
    upkeep->files = (struct upkeep_files){.writer = writer,
                                          .settings = &upkeep->settings,
                                          .data_dir = data_dir,
                                          .started_ms = upkeep->started_ms};
    upkeep->due_ms = upkeep->started_ms + SHORT_PAUSE_MS;
    if (policy->max_bytes && policy->max_bytes / LOG_SHARE < MAX_LOG_BYTES)
        limit_log(upkeep, policy->max_bytes);
    return upkeep;
}

static void log_deleted(struct upkeep *upkeep, struct tally *tally, const char *option)
{
    if (!tally->samples.buckets && !tally->binaries.count)
        return;
    log_info("%s: dropped %" PRIu64 " samples in %" PRIu64 " buckets, and %" PRIu64
             " unused binaries (%.1f MiB)",
             option, tally->samples.samples, tally->samples.buckets, tally->binaries.count,
             (double)tally->binaries.file_bytes / MIB);
    if (tally->samples.unsent_samples)
        log_warning("%s: %" PRIu64 " of those samples had not reached ClickHouse", option,
                    tally->samples.unsent_samples);
    *tally = (struct tally){0};
    upkeep->log_at_ms = clock_monotonic_ms() + LOG_GAP_MS;
}

static void log_all_deleted(struct upkeep *upkeep)
{
    log_deleted(upkeep, &upkeep->expired, "--retention");
    log_deleted(upkeep, &upkeep->evicted, "--max-size");
}

void upkeep_destroy(struct upkeep *upkeep)
{
    if (!upkeep)
        return;
    log_all_deleted(upkeep);
    aging_deinit(&upkeep->aging);
    sweeper_reset(&upkeep->sweeper);
    free(upkeep);
}

/* Returns by how many bytes the directory would exceed its limit with a database of that many
 * pages. The write-ahead log counts with its reserved size, not its real one: a long query can make
 * the log larger, but deleting samples would only add to it. */
static uint64_t excess_bytes(struct upkeep *upkeep, int64_t pages)
{
    if (!upkeep->settings.policy.max_bytes)
        return 0;
    int64_t bytes =
        pages * DATABASE_PAGE_BYTES + upkeep->log_bytes + upkeep_files_bytes(&upkeep->files);
    return (uint64_t)MAX(bytes - (int64_t)upkeep->settings.policy.max_bytes, 0);
}

/* Returns some free pages to the file system, if there are many or the directory is over its
 * limit. Returns whether the database shrank. */
static bool vacuum(struct upkeep *upkeep)
{
    int64_t pages = DB_RUN(upkeep->db, "PRAGMA page_count");
    int64_t free_pages = DB_RUN(upkeep->db, "PRAGMA freelist_count");
    if (free_pages == 0 || (free_pages < pages / FREE_SHARE && !excess_bytes(upkeep, pages)))
        return false;
    DB_RUN(upkeep->db, "PRAGMA incremental_vacuum(1024)");
    bool has_shrunk = DB_RUN(upkeep->db, "PRAGMA page_count") < pages;
    upkeep->has_shrunk |= has_shrunk;
    return has_shrunk;
}

/* Takes a step of the sweep for unused rows, if one is running or due. Returns whether it did. */
static bool sweep(struct upkeep *upkeep)
{
    int64_t start_ms = clock_monotonic_ms();
    if (!upkeep->is_sweeping) {
        if (!upkeep->has_garbage || start_ms < upkeep->sweep_at_ms)
            return false;
        upkeep->has_garbage = false;
        upkeep->sweeping_ms = 0;
    }
    upkeep->is_sweeping = sweeper_step(&upkeep->sweeper);
    upkeep->sweeping_ms += clock_monotonic_ms() - start_ms;
    if (!upkeep->is_sweeping) {
        sweeper_reset(&upkeep->sweeper);
        upkeep->unswept_buckets = 0;
        upkeep->last_sweep_ms = upkeep->sweeping_ms;
        upkeep->sweep_at_ms = clock_monotonic_ms() + upkeep->sweeping_ms * SWEEP_SHARE;
    }
    return true;
}

static bool expire_receipts_and_binaries(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    if (!retention_s)
        return false;
    if (clock_monotonic_ms() >= upkeep->receipts_at_ms) {
        if (receipts_expire(upkeep->db, clock_wall_s() - retention_s - SPOOL_AGE_S))
            return true;
        upkeep->receipts_at_ms = clock_monotonic_ms() + (int64_t)60 * MINUTE_MS;
    }
    return upkeep_files_drop(&upkeep->files, BINARIES_EXPIRING, retention_s * 1000, UINT64_MAX,
                             &upkeep->expired.binaries);
}

static bool roll_up(struct upkeep *upkeep)
{
    const struct store_policy *policy = &upkeep->settings.policy;
    /* Merging old samples into the widest time buckets first avoids moving a sample twice. */
    for (size_t i = policy->rollup_count; i-- > 0;)
        if (aging_roll_up(&upkeep->aging, &policy->rollups[i], clock_wall_s()))
            return true;
    return false;
}

static bool sweep_now(struct upkeep *upkeep)
{
    upkeep->sweep_at_ms = 0;
    return sweep(upkeep);
}

/* Returns whether to sweep for unused rows before deleting more samples. Only a sweep frees the
 * names and binaries of the samples already deleted, and that may free enough space. A slow sweep
 * is postponed, but only until a small share of the time buckets has been deleted. */
static bool should_sweep_first(struct upkeep *upkeep)
{
    return MAX(upkeep->sweeping_ms, upkeep->last_sweep_ms) < QUICK_SWEEP_MS ||
           upkeep->unswept_buckets * UNSWEPT_SHARE >=
               (uint64_t)DB_RUN(upkeep->db, "SELECT count(*) FROM _buckets");
}

/* Deletes a little to get under --max-size, least valuable data first. Returns whether it did. */
static bool make_room(struct upkeep *upkeep)
{
    uint64_t excess = excess_bytes(upkeep, DB_RUN(upkeep->db, "PRAGMA page_count") -
                                               DB_RUN(upkeep->db, "PRAGMA freelist_count"));
    if (!excess && !upkeep->aging.is_evicting)
        return false;
    struct tally *tally = &upkeep->evicted;
    if (upkeep_files_drop(&upkeep->files, BINARIES_REPLACEABLE, IN_FLIGHT_MS, excess,
                          &tally->binaries))
        return true;
    if (should_sweep_first(upkeep) && sweep_now(upkeep))
        return true;
    uint64_t buckets_before = tally->samples.buckets;
    if (aging_evict(&upkeep->aging, excess, &tally->samples)) {
        upkeep->unswept_buckets += tally->samples.buckets - buckets_before;
        upkeep->has_garbage = true;
        return true;
    }
    if (sweep_now(upkeep) || upkeep_files_drop(&upkeep->files, BINARIES_WITH_FILES, IN_FLIGHT_MS,
                                               excess, &tally->binaries))
        return true;
    if (excess && clock_monotonic_ms() >= upkeep->warn_at_ms) {
        log_warning("%s is %.1f MiB over --max-size, with only the newest samples and the binaries "
                    "in use left; raise the limit",
                    upkeep->data_dir, (double)excess / MIB);
        upkeep->warn_at_ms = clock_monotonic_ms() + (int64_t)10 * MINUTE_MS;
    }
    return false;
}

/* Does the most urgent piece of work. Returns false if there was nothing to do. */
static bool work(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    bool has_aged = retention_s && aging_expire(&upkeep->aging, clock_wall_s() - retention_s,
                                                &upkeep->expired.samples);
    if (!has_aged && make_room(upkeep))
        return true;
    if (has_aged || roll_up(upkeep)) {
        upkeep->has_garbage = true;
        return true;
    }
    return vacuum(upkeep) || sweep(upkeep) || expire_receipts_and_binaries(upkeep);
}

int64_t upkeep_due_ms(const struct upkeep *upkeep)
{
    return upkeep->due_ms;
}

bool upkeep_step(struct upkeep *upkeep, struct error *err)
{
    struct tally expired = upkeep->expired, evicted = upkeep->evicted;
    /* The transaction is deferred, so a step that finds nothing to do takes no write lock. */
    DB_RUN(upkeep->db, "BEGIN");
    bool has_worked = work(upkeep);
    sample_writer_flush(upkeep->writer);
    bool ok = db_end(upkeep->db, err);
    if (!ok) {
        sample_writer_forget(upkeep->writer);
        sweeper_reset(&upkeep->sweeper);
        upkeep->is_sweeping = false;
        upkeep->has_garbage = true;
        upkeep->expired = expired;
        upkeep->evicted = evicted;
    }

    /* Deletions are logged once no work is left, or after a minute if the work goes on. */
    bool has_more = ok && has_worked;
    if (clock_monotonic_ms() >= MAX(upkeep->log_at_ms, upkeep->due_ms + (has_more ? MINUTE_MS : 0)))
        log_all_deleted(upkeep);
    if (!has_more) {
        AUTO_FREE char *log_path = string_format("%s/" DATABASE_FILE "-wal", upkeep->data_dir);
        if (upkeep->has_shrunk || database_file_bytes(log_path) > upkeep->log_bytes)
            upkeep->has_shrunk = !database_truncate_log(upkeep->db->handle);
        upkeep->due_ms = clock_monotonic_ms() + upkeep->pause_ms;
    }
    return ok;
}
