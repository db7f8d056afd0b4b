#include "collector/store/upkeep/upkeep.h"

#include <inttypes.h>

#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/space.h"
#include "collector/store/upkeep/sweeper.h"
#include "collector/store/write/binary_table.h"
#include "collector/store/write/receipts.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    MINUTE_MS = 60 * 1000,
    SHORT_PAUSE_MS = 1000,
    LONG_PAUSE_MS = 10000,
    SHORT_AGE_S = 3600,
    REPORT_GAP_MS = 10000,
    SWEEP_SHARE = 50, /* Of the writer's time, one part in this many. */
    QUICK_SWEEP_MS = 250,
    UNSWEPT_SHARE = 16, /* Of the buckets. */
    /* Batches that have announced a binary may still be on their way to the store. */
    IN_FLIGHT_MS = 10000,
    PARKED_MS = 10 * MINUTE_MS,
    STEP_BINARIES = 64,
    SPOOL_AGE_S = 30 * 86400, /* How long after its samples a batch is still known. */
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
    uint64_t unswept_buckets;                        /* Evicted since the last pass ended. */
    int64_t sweep_at_ms, sweeping_ms, last_sweep_ms; /* The latter two are time spent. */

    struct tally expired, evicted; /* Since the last report. */
    int64_t report_at_ms, receipts_at_ms, warn_at_ms;
};

static int64_t choose_pause_ms(const struct policy *policy)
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
        .has_garbage = true, /* The last run may have ended within a pass. */
    };
    upkeep->due_ms = upkeep->started_ms + SHORT_PAUSE_MS;
    space_init(&upkeep->space, db, data_dir, settings->policy.max_bytes);
    return upkeep;
}

static void report(struct upkeep *upkeep, struct tally *tally, const char *option)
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
    upkeep->report_at_ms = clock_monotonic_ms() + REPORT_GAP_MS;
}

static void report_all(struct upkeep *upkeep)
{
    report(upkeep, &upkeep->expired, "--retention");
    report(upkeep, &upkeep->evicted, "--max-size");
}

void upkeep_destroy(struct upkeep *upkeep)
{
    if (!upkeep)
        return;
    report_all(upkeep);
    aging_destroy(upkeep->aging);
    sweeper_destroy(upkeep->sweeper);
    free(upkeep);
}

/* Drops unused binaries that have been idle for so long, until their files add up to the bytes. */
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
    bool goes_on = sweeper_step(upkeep->sweeper);
    upkeep->sweeping_ms += clock_monotonic_ms() - start_ms;
    if (!goes_on) {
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

static bool expire_the_rest(struct upkeep *upkeep)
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
    const struct policy *policy = &upkeep->settings.policy;
    for (size_t i = policy->rollup_count; i-- > 0;) /* The widest first saves moving rows twice. */
        if (aging_roll_up(upkeep->aging, &policy->rollups[i], clock_wall_s()))
            return true;
    return false;
}

static bool sweep_now(struct upkeep *upkeep)
{
    upkeep->sweep_at_ms = 0;
    return sweep(upkeep);
}

/* Only a sweep frees the names and binaries of evicted samples, and that may be enough. A slow one
 * is put off, but only while few buckets can have been evicted in vain. */
static bool should_sweep_first(struct upkeep *upkeep)
{
    return MAX(upkeep->sweeping_ms, upkeep->last_sweep_ms) < QUICK_SWEEP_MS ||
           upkeep->unswept_buckets * UNSWEPT_SHARE >=
               (uint64_t)DB_RUN(upkeep->db, "SELECT count(*) FROM _buckets");
}

/* Gives up what is missed least. */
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

/* Does the most urgent piece of work, and returns whether there was one. */
static bool work(struct upkeep *upkeep)
{
    bool has_aged = expire_samples(upkeep);
    if (!has_aged && make_room(upkeep))
        return true;
    if (has_aged || roll_up(upkeep)) {
        upkeep->has_garbage = true;
        return true;
    }
    return space_vacuum(&upkeep->space) || sweep(upkeep) || expire_the_rest(upkeep);
}

int64_t upkeep_due_ms(const struct upkeep *upkeep)
{
    return upkeep->due_ms;
}

bool upkeep_step(struct upkeep *upkeep, struct error *err)
{
    struct tally expired = upkeep->expired, evicted = upkeep->evicted;
    /* Deferred, so that finding nothing to do takes no lock. */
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

    /* A run of steps is reported when it ends, unless that takes long. */
    bool goes_on = ok && has_worked;
    if (clock_monotonic_ms() >=
        MAX(upkeep->report_at_ms, upkeep->due_ms + (goes_on ? MINUTE_MS : 0)))
        report_all(upkeep);
    if (!goes_on) {
        space_trim_log(&upkeep->space);
        upkeep->due_ms = clock_monotonic_ms() + upkeep->pause_ms;
    }
    return ok;
}
