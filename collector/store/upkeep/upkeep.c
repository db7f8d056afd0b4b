#include "collector/store/upkeep/upkeep.h"

#include <errno.h>
#include <inttypes.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/tables/receipts.h"
#include "collector/store/tables/runtime_table.h"
#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/damage.h"
#include "collector/store/upkeep/files.h"
#include "collector/store/upkeep/reserve.h"
#include "collector/store/upkeep/sweeper.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    MINUTE_MS = 60 * 1000,
    SHORT_PAUSE_MS = 1000,
    SUMMARY_PAUSE_MS = 10,
    LONG_PAUSE_MS = 10000,
    SHORT_AGE_S = 3600,
    LOG_GAP_MS = 10000,
    /* The database may be over its size for this long, since a new bucket soon frees the last. */
    OVERSIZE_GRACE_MS = 5000,
    /* After a sweep for unused rows, the next one waits this many times as long as the sweep
     * took. */
    SWEEP_SHARE = 50,
    QUICK_SWEEP_MS = 250,
    /* A slow sweep for unused rows waits until --max-size has deleted 1/32 of the samples. */
    UNSWEPT_SHARE = 32,
    /* A batch's id outlives the retention by this long, since an agent may still resend the
     * batch. */
    SPOOL_AGE_S = 30 * 86400,

    /* A host is remembered for at least this long, whatever the retention, so that `status` can
     * tell that it has fallen silent. */
    HOST_MEMORY_S = 3600,
    /* A rollup whose age is this many times its width waits until it can fill a whole bucket. */
    PATIENT_ROLLUP = 10,

    MAX_HALVINGS = 8,
    VACUUM_ROUNDS = 256,
    FREE_SHARE = 32, /* Free pages are kept for reuse while they are under 1/32 of the file. */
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
    struct guards *guards;
    struct reserve reserve;
    bool has_stepped; /* Until the first step, it is unknown whether deleting needs the reserve. */
    bool needs_reserve; /* A step found the disk full, and deleting has not finished since. */
    /* The size of a step has been halved this many times, because it did not fit the reserve. */
    unsigned halvings;
    struct damage damage;
    int64_t least_buckets; /* What --max-size must keep since the summary broke, or 0. */
    int64_t now; /* The trusted time of this step. The system's clock must not decide anything. */
    int64_t started_ms, due_ms, pause_ms; /* pause_ms is the wait after an idle step. */

    /* A vacuum has shrunk the database, but the file shrinks only at the next checkpoint. */
    bool has_shrunk;

    struct sweeper sweeper;
    bool is_sweeping;
    uint64_t unswept_samples; /* Those deleted for --max-size since the last sweep. */
    /* When the next sweep for unused rows may start, and how long this one and the last have
     * run. */
    int64_t sweep_at_ms, sweeping_ms, last_sweep_ms;

    struct tally expired, evicted; /* What was deleted since the last log message. */
    int64_t log_at_ms, receipts_at_ms;
    int64_t oversized_ms; /* Since when the database has been over its size, or 0. */
    int64_t failed_ms;    /* When a step last failed. */
};

struct upkeep *upkeep_create(struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings, struct guards *guards)
{
    const struct store_policy *policy = &settings->policy;
    bool has_short_age = (policy->rollup_count > 0 && policy->rollups[0].age_s < SHORT_AGE_S) ||
                         (policy->thinning_count > 0 && policy->thinnings[0].age_s < SHORT_AGE_S) ||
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
        .guards = guards,
        .reserve = {writer->db, &guards->warnings, data_dir, policy->max_bytes},
        .damage = {writer->db, &guards->warnings},
    };
    writer->has_garbage = true; /* The previous collector may have left unused rows undeleted. */
    upkeep->files = (struct upkeep_files){
        .writer = writer, .settings = &upkeep->settings, .started_ms = upkeep->started_ms};
    upkeep->due_ms = upkeep->started_ms + SHORT_PAUSE_MS;
    wal_guard_limit(&guards->wal, policy->max_bytes);
    damage_recall(&upkeep->damage);
    damage_restore_buckets(upkeep->db);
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

static void log_thinned(struct upkeep *upkeep)
{
    struct aging_thinned *thinned = &upkeep->aging.thinned;
    if (!thinned->buckets)
        return;
    if (thinned->rows_after < thinned->rows_before) {
        log_info("--thin: kept %" PRIu64 " of %" PRIu64 " rows in %" PRIu64 " buckets",
                 thinned->rows_after, thinned->rows_before, thinned->buckets);
        upkeep->log_at_ms = clock_monotonic_ms() + LOG_GAP_MS;
    }
    *thinned = (struct aging_thinned){0};
}

static void log_all_deleted(struct upkeep *upkeep)
{
    damage_log_skipped(&upkeep->damage);
    log_thinned(upkeep);
    log_deleted(upkeep, &upkeep->expired, "--retention");
    log_deleted(upkeep, &upkeep->evicted, "--max-size");
}

void upkeep_destroy(struct upkeep *upkeep)
{
    if (!upkeep)
        return;
    log_all_deleted(upkeep);
    reserve_finish(&upkeep->reserve);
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
    int64_t bytes = pages * DATABASE_PAGE_BYTES + upkeep->guards->wal.budget_bytes +
                    reserve_share_bytes(upkeep->settings.policy.max_bytes) +
                    upkeep_files_bytes(&upkeep->files);
    return (uint64_t)MAX(bytes - (int64_t)upkeep->settings.policy.max_bytes, 0);
}

/* Returns some free pages to the file system, if there are many, the directory is over its
 * limit or the disk is full. Returns whether the database shrank. */
static bool vacuum(struct upkeep *upkeep)
{
    if (!damage_start_task(&upkeep->damage, TASK_VACUUM))
        return false;
    int64_t pages = DB_RUN(upkeep->db, "PRAGMA page_count");
    int64_t free_pages = DB_RUN(upkeep->db, "PRAGMA freelist_count");
    if (free_pages == 0 || (free_pages < pages / FREE_SHARE && !excess_bytes(upkeep, pages) &&
                            !reserve_is_disk_full(&upkeep->reserve)))
        return false;
    for (int i = 0; i < VACUUM_ROUNDS >> upkeep->halvings; i++)
        DB_RUN(upkeep->db, "PRAGMA incremental_vacuum(4)");
    bool has_shrunk = DB_RUN(upkeep->db, "PRAGMA page_count") < pages;
    upkeep->has_shrunk |= has_shrunk;
    return has_shrunk;
}

/* Takes a step of the sweep for unused rows, if one is running or due. Returns whether it did. */
static bool sweep(struct upkeep *upkeep)
{
    if (!damage_start_task(&upkeep->damage, TASK_SWEEP))
        return false;
    int64_t start_ms = clock_monotonic_ms();
    if (!upkeep->is_sweeping) {
        if (!upkeep->writer->has_garbage || start_ms < upkeep->sweep_at_ms)
            return false;
        upkeep->writer->has_garbage = false;
        upkeep->sweeping_ms = 0;
    }
    upkeep->sweeper.halvings = upkeep->halvings;
    upkeep->is_sweeping = sweeper_step(&upkeep->sweeper);
    upkeep->sweeping_ms += clock_monotonic_ms() - start_ms;
    if (!upkeep->is_sweeping) {
        sweeper_reset(&upkeep->sweeper);
        upkeep->unswept_samples = 0;
        upkeep->last_sweep_ms = upkeep->sweeping_ms;
        upkeep->sweep_at_ms = clock_monotonic_ms() + upkeep->sweeping_ms * SWEEP_SHARE;
    }
    return true;
}

static bool drop_binaries(struct upkeep *upkeep, enum binary_choice choice, int64_t idle_ms,
                          struct tally *tally)
{
    return damage_start_task(&upkeep->damage, TASK_BINARIES) &&
           upkeep_files_drop(&upkeep->files, choice, idle_ms, &tally->binaries);
}

static bool expire_receipts_and_binaries(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    if (!retention_s)
        return false;
    if (clock_monotonic_ms() >= upkeep->receipts_at_ms &&
        damage_start_task(&upkeep->damage, TASK_RECEIPTS)) {
        if (receipts_expire(upkeep->db, upkeep->now - retention_s - SPOOL_AGE_S))
            return true;
        upkeep->receipts_at_ms = clock_monotonic_ms() + (int64_t)60 * MINUTE_MS;
    }
    return drop_binaries(upkeep, BINARIES_EXPIRING, retention_s * 1000, &upkeep->expired);
}

static bool roll_up(struct upkeep *upkeep)
{
    const struct store_policy *policy = &upkeep->settings.policy;
    /* Merging old samples into the widest time buckets first avoids moving a sample twice. */
    for (size_t i = policy->rollup_count;
         i-- > 0 && damage_start_task(&upkeep->damage, TASK_ROLL_UP);) {
        const struct store_rollup *rollup = &policy->rollups[i];
        int64_t cutoff = upkeep->now - rollup->age_s;
        if (rollup->age_s / PATIENT_ROLLUP >= rollup->width_s)
            cutoff = bucket_start(cutoff, rollup->width_s);
        cutoff = damage_limit_cutoff(&upkeep->damage, cutoff, rollup->width_s);
        if (aging_roll_up(&upkeep->aging, rollup->width_s, cutoff))
            return true;
    }
    return false;
}

static bool thin(struct upkeep *upkeep)
{
    return damage_start_task(&upkeep->damage, TASK_THIN) &&
           aging_thin(&upkeep->aging, &upkeep->settings.policy, upkeep->now);
}

/* A host, or one of its runtimes, is forgotten when it was last seen before all that is stored. */
static bool forget_hosts(struct upkeep *upkeep)
{
    const struct store_policy *policy = &upkeep->settings.policy;
    if (!damage_start_task(&upkeep->damage, TASK_SWEEP))
        return false;
    int64_t cutoff = policy->retention_s ? upkeep->now - policy->retention_s : 0;
    if (policy->max_bytes)
        cutoff = MAX(cutoff, DB_RUN(upkeep->db, "SELECT min(ages_from) FROM _buckets"));
    cutoff = MIN(cutoff, upkeep->now - HOST_MEMORY_S);
    return aging_forget_hosts(&upkeep->aging, cutoff) || runtime_table_expire(upkeep->db, cutoff);
}

static bool sweep_now(struct upkeep *upkeep)
{
    upkeep->sweep_at_ms = 0;
    return sweep(upkeep);
}

/* Returns whether to sweep for unused rows before deleting more samples. Only a sweep frees the
 * names and binaries of the samples already deleted, and that may free enough space. A slow sweep
 * is postponed, but only until a small share of the samples has been deleted. */
static bool should_sweep_first(struct upkeep *upkeep)
{
    return MAX(upkeep->sweeping_ms, upkeep->last_sweep_ms) < QUICK_SWEEP_MS ||
           upkeep->unswept_samples * UNSWEPT_SHARE >=
               (uint64_t)DB_RUN(upkeep->db, "SELECT total(count) FROM _events");
}

/* A broken summary deletes no stacks, so deleting samples might never free enough. The store then
 * keeps as many time buckets as would have fitted if they had taken their stacks along. */
static bool keeps_history_for_repair(struct upkeep *upkeep, uint64_t excess)
{
    struct db *db = upkeep->db;
    if (upkeep->aging.is_evicting || !DB_RUN(db, "SELECT is_summary_broken FROM _store"))
        return false;
    int64_t buckets = DB_RUN(db, "SELECT count(*) FROM _buckets");
    double bytes = (double)DB_RUN(db, "PRAGMA page_count") * DATABASE_PAGE_BYTES;
    if (!upkeep->least_buckets)
        upkeep->least_buckets = MAX((int64_t)((double)buckets * (1 - (double)excess / bytes)), 1);
    return buckets <= upkeep->least_buckets;
}

static bool evict(struct upkeep *upkeep, uint64_t bytes)
{
    if (!damage_start_task(&upkeep->damage, TASK_EVICT) || keeps_history_for_repair(upkeep, bytes))
        return false;
    /* After damage, asking for a single byte keeps the step to the oldest time bucket. */
    damage_limit_cutoff(&upkeep->damage, INT64_MAX, 0);
    return aging_evict(&upkeep->aging,
                       upkeep->damage.was_found || upkeep->least_buckets ? 1 : bytes,
                       &upkeep->evicted.samples);
}

static void warn_of_excess(struct upkeep *upkeep, uint64_t excess)
{
    if (!upkeep->oversized_ms)
        upkeep->oversized_ms = clock_monotonic_ms();
    if (clock_monotonic_ms() - upkeep->oversized_ms >= OVERSIZE_GRACE_MS)
        warnings_set(&upkeep->guards->warnings, WARNING_OVER_MAX_SIZE,
                     "the database in %s is %.1f MiB over its share of --max-size, with only the "
                     "newest samples left; raise the limit",
                     upkeep->data_dir, (double)excess / MIB);
}

/* Deletes a little to get under --max-size, least valuable data first. Returns whether it did. */
static bool make_room(struct upkeep *upkeep)
{
    uint64_t excess = excess_bytes(upkeep, DB_RUN(upkeep->db, "PRAGMA page_count") -
                                               DB_RUN(upkeep->db, "PRAGMA freelist_count"));
    if (!excess) {
        upkeep->oversized_ms = 0;
        if (warnings_clear(&upkeep->guards->warnings, WARNING_OVER_MAX_SIZE))
            log_info("the database fits --max-size again");
    }
    if (!excess && !upkeep->aging.is_evicting)
        return false;
    if (upkeep->writer->awaits_summary) /* What it frees may be enough. */
        return false;
    struct tally *tally = &upkeep->evicted;
    if (drop_binaries(upkeep, BINARIES_REPLACEABLE, BINARY_IN_FLIGHT_MS, tally))
        return true;
    if (should_sweep_first(upkeep) && sweep_now(upkeep))
        return true;
    uint64_t samples_before = tally->samples.samples;
    if (evict(upkeep, excess)) {
        upkeep->unswept_samples += tally->samples.samples - samples_before;
        upkeep->writer->has_garbage = true;
        return true;
    }
    if (sweep_now(upkeep))
        return true;
    if (excess && !upkeep->db->failed && !upkeep->damage.was_found && !upkeep->least_buckets)
        warn_of_excess(upkeep, excess);
    return false;
}

static bool expire(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    if (!retention_s || !damage_start_task(&upkeep->damage, TASK_EXPIRE))
        return false;
    int64_t cutoff = damage_limit_cutoff(&upkeep->damage, upkeep->now - retention_s, 0);
    upkeep->aging.expires_singly = upkeep->damage.was_found;
    upkeep->aging.leaves_chunks_of = upkeep->damage.retried_bucket_id;
    return aging_expire(&upkeep->aging, cutoff, &upkeep->expired.samples);
}

/* Does the most urgent piece of work. Returns false if there was nothing to do. */
static bool work(struct upkeep *upkeep, bool may_only_delete)
{
    bool has_aged = expire(upkeep);
    if (!has_aged && make_room(upkeep))
        return true;
    if (has_aged || (!may_only_delete && (roll_up(upkeep) || thin(upkeep)))) {
        upkeep->writer->has_garbage = true;
        return true;
    }
    return vacuum(upkeep) || sweep(upkeep) || expire_receipts_and_binaries(upkeep) ||
           forget_hosts(upkeep);
}

int64_t upkeep_due_ms(const struct upkeep *upkeep)
{
    return upkeep->due_ms;
}

/* Returns whether the later of the two times of a clock that has jumped would expire samples. */
static bool is_retention_held(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    int64_t jump_s = llabs(upkeep->guards->clock.warned_jump_ms) / 1000;
    if (!retention_s || !jump_s)
        return false;
    struct error ignored;
    DB_RUN(upkeep->db, "BEGIN");
    bool is_held = DB_RUN(upkeep->db, "SELECT 1 FROM _buckets WHERE ages_from <= ? LIMIT 1",
                          DB_INT(upkeep->now + jump_s - retention_s));
    db_end(upkeep->db, &ignored);
    return is_held;
}

void upkeep_tend(struct upkeep *upkeep)
{
    reserve_tend(&upkeep->reserve);
    upkeep->now = upkeep->files.now =
        clock_guard_tend(&upkeep->guards->clock, upkeep->db, &upkeep->guards->warnings);
    if (is_retention_held(upkeep))
        warnings_raise(&upkeep->guards->warnings, WARNING_RETENTION_HELD);
    else
        warnings_clear(&upkeep->guards->warnings, WARNING_RETENTION_HELD);
}

void upkeep_note_failure(struct upkeep *upkeep, const struct error *err)
{
    if (err->errno_value == ENOSPC)
        reserve_note_full(&upkeep->reserve);
    damage_note(&upkeep->guards->warnings, err);
}

static bool run_transaction(struct upkeep *upkeep, bool may_only_delete, bool *has_worked,
                            struct error *err)
{
    struct tally expired = upkeep->expired, evicted = upkeep->evicted;
    struct aging_thinned thinned = upkeep->aging.thinned;
    /* The transaction is deferred, so a step that finds nothing to do takes no write lock. */
    DB_RUN(upkeep->db, "BEGIN");
    *has_worked = work(upkeep, may_only_delete);
    sample_writer_flush(upkeep->writer);
    bool ok = db_end(upkeep->db, err);
    if (!ok) {
        sample_writer_forget(upkeep->writer);
        sweeper_reset(&upkeep->sweeper);
        upkeep->is_sweeping = false;
        upkeep->writer->has_garbage = true;
        upkeep->expired = expired;
        upkeep->evicted = evicted;
        upkeep->aging.thinned = thinned;
    }
    return ok;
}

bool upkeep_summarize_with_reserve(struct upkeep *upkeep, struct summary *summary,
                                   struct error *err)
{
    reserve_note_full(&upkeep->reserve);
    /* A summary that is behind grows the database, and could use up the reserve. So deleting goes
     * first, for as long as it gets anywhere. */
    if (!upkeep->has_stepped || (upkeep->needs_reserve && upkeep->halvings < MAX_HALVINGS))
        return false;
    reserve_release(&upkeep->reserve);
    bool ok = summary_step(summary, err);
    reserve_retake(&upkeep->reserve);
    upkeep->writer->awaits_summary &= ok;
    return ok;
}

/* A full disk, damage and another program's lock have warnings of their own. A step that succeeds
 * may have done another task than the one that failed, so it does not end the warning at once. */
static void report_step(struct upkeep *upkeep, bool has_worked, const struct error *failure)
{
    struct warnings *warnings = &upkeep->guards->warnings;
    if (!failure) {
        if ((!has_worked || clock_monotonic_ms() - upkeep->failed_ms >= MINUTE_MS) &&
            warnings_clear(warnings, WARNING_UPKEEP_FAILING))
            log_info("old samples are being deleted again");
    } else if (failure->kind != ERROR_BUSY && failure->errno_value != ENOSPC &&
               failure->errno_value != EUCLEAN) {
        upkeep->failed_ms = clock_monotonic_ms();
        warnings_set(warnings, WARNING_UPKEEP_FAILING,
                     "retention is failing, so old samples are not being deleted or merged: %s",
                     failure->text);
    }
}

bool upkeep_step(struct upkeep *upkeep, struct error *err)
{
    upkeep_tend(upkeep);
    bool has_worked;
    bool uses_reserve = upkeep->needs_reserve;
    upkeep->has_stepped = true;
    if (uses_reserve)
        reserve_release(&upkeep->reserve);
    bool ok = run_transaction(upkeep, uses_reserve, &has_worked, err);
    if (uses_reserve)
        reserve_retake(&upkeep->reserve);
    report_step(upkeep, has_worked, ok ? NULL : err);
    upkeep->needs_reserve = ok ? uses_reserve && has_worked : err->errno_value == ENOSPC;
    bool can_shrink = !ok && uses_reserve && upkeep->halvings < MAX_HALVINGS;
    if (ok && !has_worked)
        upkeep->halvings = 0;
    if (upkeep->needs_reserve && (!uses_reserve || can_shrink)) {
        upkeep->halvings += can_shrink;
        reserve_note_full(&upkeep->reserve);
        return true; /* The next step is due at once. */
    }

    /* Deletions are logged once no work is left, or after a minute if the work goes on. */
    bool has_more = ok ? has_worked : damage_get_past(&upkeep->damage, err);
    if (clock_monotonic_ms() >= MAX(upkeep->log_at_ms, upkeep->due_ms + (has_more ? MINUTE_MS : 0)))
        log_all_deleted(upkeep);
    if (!has_more) {
        if (upkeep->has_shrunk)
            upkeep->has_shrunk = !database_truncate_log(upkeep->db->handle, NULL);
        upkeep->due_ms = clock_monotonic_ms() +
                         (upkeep->writer->awaits_summary ? SUMMARY_PAUSE_MS : upkeep->pause_ms);
    }
    return ok;
}
