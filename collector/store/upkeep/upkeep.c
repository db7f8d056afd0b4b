#include "collector/store/upkeep/upkeep.h"

#include <inttypes.h>

#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/receipts.h"
#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/space.h"
#include "collector/store/upkeep/sweeper.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    MINUTE_MS = 60 * 1000,
    SHORT_PAUSE_MS = 1000,
    LONG_PAUSE_MS = 10000,
    SHORT_AGE_S = 3600,
    LOG_GAP_MS = 10000,
    /* After a sweep, the next one waits this many times as long as the sweep took. */
    SWEEP_SHARE = 50,
    QUICK_SWEEP_MS = 250,
    /* A slow sweep is postponed until one bucket in this many has been evicted. */
    UNSWEPT_SHARE = 16,
    /* A binary is kept at least this long after it was announced, because the batches that use it
     * may still be on their way to the store. */
    IN_FLIGHT_MS = 10000,
    PARKED_MS = 10 * MINUTE_MS,
    STEP_BINARIES = 64,
    /* How much longer than the retention a batch's id is remembered, since an agent can send it
     * again from its spool. */
    SPOOL_AGE_S = 30 * 86400,
};

struct tally {
    struct aging_dropped samples;
    uint64_t binaries, file_bytes;
};

struct upkeep {
    struct db *db;
    struct sample_writer *writer;
    struct store_upkeep settings;
    struct aging *aging;
    struct space space;
    int64_t started_ms, due_ms, pause_ms;

    struct sweeper *sweeper; /* NULL between passes. */
    bool has_garbage;
    uint64_t unswept_buckets; /* Buckets evicted since the last pass ended. */
    /* When the next pass may start, and the time spent on the current pass and on the previous
     * one. */
    int64_t sweep_at_ms, sweeping_ms, last_sweep_ms;

    struct tally expired, evicted; /* What was deleted since the last log message. */
    int64_t log_at_ms, receipts_at_ms, warn_at_ms;
};

/* Returns how long to wait after a step that found nothing to do. */
static int64_t choose_pause_ms(const struct store_policy *policy)
{
    bool is_short = (policy->rollup_count > 0 && policy->rollups[0].age_s < SHORT_AGE_S) ||
                    (policy->retention_s > 0 && policy->retention_s < SHORT_AGE_S);
    return is_short || policy->max_bytes ? SHORT_PAUSE_MS : LONG_PAUSE_MS;
}

struct upkeep *upkeep_create(struct db *db, struct sample_writer *writer, const char *data_dir,
                             const struct store_upkeep *settings)
{
    struct upkeep *upkeep = NEW(struct upkeep);
    *upkeep = (struct upkeep){
        .db = db,
        .writer = writer,
        .settings = *settings,
        .aging = aging_create(db, writer),
        .started_ms = clock_monotonic_ms(),
        .pause_ms = choose_pause_ms(&settings->policy),
        .has_garbage = true, /* The previous collector may have stopped in the middle of a pass. */
    };
    upkeep->due_ms = upkeep->started_ms + SHORT_PAUSE_MS;
    space_init(&upkeep->space, db, data_dir, settings->policy.max_bytes);
    return upkeep;
}

static void log_deleted(struct upkeep *upkeep, struct tally *tally, const char *option)
{
    if (!tally->samples.buckets && !tally->binaries)
        return;
    log_info("%s: dropped %" PRIu64 " samples in %" PRIu64 " buckets, and %" PRIu64
             " unused binaries (%.1f MiB)",
             option, tally->samples.samples, tally->samples.buckets, tally->binaries,
             (double)tally->file_bytes / MIB);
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
    aging_destroy(upkeep->aging);
    sweeper_destroy(upkeep->sweeper);
    free(upkeep);
}

/* Deletes unused binaries that have been idle for idle_ms, until their files add up to `bytes`.
 * Returns whether it deleted any. Parked batches may need binaries that no stored sample uses, so
 * binaries are kept longer while any batch is parked. */
static bool drop_binaries(struct upkeep *upkeep, enum binary_choice choice, int64_t idle_ms,
                          uint64_t bytes, struct tally *tally)
{
    int64_t now_ms = clock_monotonic_ms();
    if (DB_RUN(upkeep->db, "SELECT EXISTS (SELECT 1 FROM _parked)")) {
        if (now_ms - upkeep->started_ms < PARKED_MS)
            return false;
        idle_ms = MAX(idle_ms, PARKED_MS);
    }
    SCOPED(unused_binaries) unused = {0};
    binary_table_list_unused(upkeep->db, choice, clock_wall_s() - idle_ms / 1000, &unused);
    uint64_t count = 0, freed = 0;
    ARRAY_EACH (binary, unused.list) {
        if (upkeep->db->failed || count == STEP_BINARIES || freed >= bytes)
            break;
        if (!upkeep->settings.release(upkeep->settings.context, &binary->id, now_ms - idle_ms,
                                      &freed))
            continue;
        stack_table_delete_binary(sample_writer_stacks(upkeep->writer), binary->row);
        count++;
    }
    if (count > 0)
        space_measure_again(&upkeep->space);
    tally->binaries += count;
    tally->file_bytes += freed;
    return count > 0;
}

/* Takes a step of the current pass, or starts a pass if one is due. Returns whether it did. */
static bool sweep(struct upkeep *upkeep)
{
    int64_t start_ms = clock_monotonic_ms();
    if (!upkeep->sweeper) {
        if (!upkeep->has_garbage || start_ms < upkeep->sweep_at_ms)
            return false;
        upkeep->sweeper = sweeper_create(upkeep->db, upkeep->writer);
        upkeep->has_garbage = false;
        upkeep->sweeping_ms = 0;
    }
    bool has_more = sweeper_step(upkeep->sweeper);
    upkeep->sweeping_ms += clock_monotonic_ms() - start_ms;
    if (!has_more) {
        sweeper_destroy(TAKE(upkeep->sweeper));
        upkeep->unswept_buckets = 0;
        upkeep->last_sweep_ms = upkeep->sweeping_ms;
        upkeep->sweep_at_ms = clock_monotonic_ms() + upkeep->sweeping_ms * SWEEP_SHARE;
    }
    return true;
}

static bool expire_samples(struct upkeep *upkeep)
{
    int64_t retention_s = upkeep->settings.policy.retention_s;
    return retention_s &&
           aging_expire(upkeep->aging, clock_wall_s() - retention_s, &upkeep->expired.samples);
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
    return drop_binaries(upkeep, BINARIES_EXPIRING, retention_s * 1000, UINT64_MAX,
                         &upkeep->expired);
}

static bool roll_up(struct upkeep *upkeep)
{
    const struct store_policy *policy = &upkeep->settings.policy;
    /* Applying the widest rollup first avoids moving a row twice. */
    for (size_t i = policy->rollup_count; i-- > 0;)
        if (aging_roll_up(upkeep->aging, &policy->rollups[i], clock_wall_s()))
            return true;
    return false;
}

static bool sweep_now(struct upkeep *upkeep)
{
    upkeep->sweep_at_ms = 0;
    return sweep(upkeep);
}

/* Returns whether to sweep before evicting more samples. Only a sweep frees the names and binaries
 * of the samples already evicted, and that may free enough space. A slow sweep is postponed, but
 * only until a small share of the buckets has been evicted. */
static bool should_sweep_first(struct upkeep *upkeep)
{
    return MAX(upkeep->sweeping_ms, upkeep->last_sweep_ms) < QUICK_SWEEP_MS ||
           upkeep->unswept_buckets * UNSWEPT_SHARE >=
               (uint64_t)DB_RUN(upkeep->db, "SELECT count(*) FROM _buckets");
}

/* Takes one step towards --max-size, deleting the least valuable data first. Returns whether it did
 * anything. */
static bool make_room(struct upkeep *upkeep)
{
    uint64_t excess = space_excess(&upkeep->space);
    if (!excess && !aging_is_evicting(upkeep->aging))
        return false;
    struct tally *tally = &upkeep->evicted;
    if (drop_binaries(upkeep, BINARIES_REPLACEABLE, IN_FLIGHT_MS, excess, tally))
        return true;
    if (should_sweep_first(upkeep) && sweep_now(upkeep))
        return true;
    uint64_t buckets_before = tally->samples.buckets;
    if (aging_evict(upkeep->aging, excess, &tally->samples)) {
        upkeep->unswept_buckets += tally->samples.buckets - buckets_before;
        upkeep->has_garbage = true;
        return true;
    }
    if (sweep_now(upkeep))
        return true;
    if (drop_binaries(upkeep, BINARIES_WITH_FILES, IN_FLIGHT_MS, excess, tally))
        return true;
    if (excess && clock_monotonic_ms() >= upkeep->warn_at_ms) {
        log_warning("%s is %.1f MiB over --max-size, with only the newest samples and the binaries "
                    "in use left; raise the limit",
                    upkeep->space.data_dir, (double)excess / MIB);
        upkeep->warn_at_ms = clock_monotonic_ms() + (int64_t)10 * MINUTE_MS;
    }
    return false;
}

/* Does the most urgent piece of work. Returns false if there was nothing to do. */
static bool work(struct upkeep *upkeep)
{
    bool has_aged = expire_samples(upkeep);
    if (!has_aged && make_room(upkeep))
        return true;
    if (has_aged || roll_up(upkeep)) {
        upkeep->has_garbage = true;
        return true;
    }
    return space_vacuum(&upkeep->space) || sweep(upkeep) || expire_receipts_and_binaries(upkeep);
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
        sweeper_destroy(TAKE(upkeep->sweeper));
        upkeep->has_garbage = true;
        upkeep->expired = expired;
        upkeep->evicted = evicted;
    }

    /* A series of steps is logged when it ends, or after a minute if it is still running. */
    bool has_more = ok && has_worked;
    if (clock_monotonic_ms() >= MAX(upkeep->log_at_ms, upkeep->due_ms + (has_more ? MINUTE_MS : 0)))
        log_all_deleted(upkeep);
    if (!has_more) {
        space_trim_log(&upkeep->space);
        upkeep->due_ms = clock_monotonic_ms() + upkeep->pause_ms;
    }
    return ok;
}
