#include "collector/store/upkeep/damage.h"

#include <errno.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    PAUSE_MS = 10 * 60 * 1000,
    /* Beyond this many buckets and this share of all, --max-size would have to delete most of the
     * newer samples to make up for the ones that it cannot delete. */
    FEW_BUCKETS = 8,
    MAX_ASIDE_SHARE = 4,
};

/* This is added to the ages_from of a bucket that is set aside. */
#define ASIDE_S (INT64_C(1) << 50)

static const char *const task_names[TASK_COUNT] = {
    [TASK_EXPIRE] = "--retention",
    [TASK_EVICT] = "--max-size",
    [TASK_ROLL_UP] = "--rollup",
    [TASK_THIN] = "--thin",
    [TASK_VACUUM] = "shrinking the file",
    [TASK_SWEEP] = "deleting unused names",
    [TASK_RECEIPTS] = "deleting old ids of batches",
    [TASK_BINARIES] = "deleting unused binaries",
};

static void pause_task(struct damage *damage)
{
    log_warning("%s pauses for %d minutes, because the database is damaged",
                task_names[damage->task], PAUSE_MS / 60000);
    damage->paused_until_ms[damage->task] = clock_monotonic_ms() + PAUSE_MS;
}

/* Returns how many more buckets may be set aside. --retention can make that negative. */
static int64_t room_aside(struct db *db)
{
    return DB_RUN(db, "SELECT max(?, count(*) / ?) - total(ages_from > ?) FROM _buckets",
                  DB_INT(FEW_BUCKETS), DB_INT(MAX_ASIDE_SHARE), DB_INT(ASIDE_S / 2));
}

bool damage_start_task(struct damage *damage, enum upkeep_task task)
{
    if (damage->db->failed || clock_monotonic_ms() < damage->paused_until_ms[task])
        return false;
    damage->task = task;
    damage->bucket_id = 0;
    if (task == TASK_EVICT && damage->has_expiry_skipped && room_aside(damage->db) < 0) {
        pause_task(damage);
        return false;
    }
    return true;
}

int64_t damage_limit_cutoff(struct damage *damage, int64_t cutoff, int64_t width_s)
{
    if (!damage->was_found)
        return cutoff;
    sqlite3_stmt *query = DB_QUERY(damage->db,
                                   "SELECT id, ages_from FROM _buckets WHERE ages_from <= ?1"
                                   " AND (?2 = 0 OR (duration, is_rolled_up) < (?2, 1))"
                                   " ORDER BY ages_from, time LIMIT 1",
                                   DB_INT(cutoff), DB_INT(width_s));
    DB_FETCH(damage->db, query, &damage->bucket_id, &cutoff);
    return cutoff;
}

bool damage_note(struct warnings *warnings, const struct error *err)
{
    if (err->errno_value == EUCLEAN)
        warnings_raise(warnings, WARNING_DAMAGE);
    return err->errno_value == EUCLEAN;
}

bool damage_bypass_indexes(struct db *db)
{
    DB_RUN(db, "BEGIN IMMEDIATE");
    DB_RUN(db, "UPDATE _store SET indexed_location = -1, indexed_function = -1,"
               " is_summary_broken = 1 WHERE indexed_location >= 0");
    bool has_changed = db_changed(db);
    struct error ignored;
    return db_end(db, &ignored) && has_changed;
}

void damage_recall(struct damage *damage)
{
    struct error ignored;
    DB_RUN(damage->db, "BEGIN");
    if (DB_RUN(damage->db, "SELECT has_met_damage OR is_summary_broken FROM _store"))
        warnings_raise(damage->warnings, WARNING_DAMAGE);
    db_end(damage->db, &ignored);
}

static bool set_bucket_aside(struct damage *damage)
{
    struct db *db = damage->db;
    DB_RUN(db, "BEGIN IMMEDIATE");
    bool may_skip = damage->task == TASK_EXPIRE || room_aside(db) > 0;
    if (may_skip)
        DB_RUN(db,
               "UPDATE _buckets SET ages_from = ages_from + ?1"
               " WHERE id = ?2 AND ages_from < ?1 / 2",
               DB_INT(ASIDE_S), DB_INT(damage->bucket_id));
    bool has_changed = may_skip && db_changed(db);
    struct error ignored;
    return db_end(db, &ignored) && has_changed;
}

bool damage_get_past(struct damage *damage, const struct error *err)
{
    if (!damage_note(damage->warnings, err))
        return false;
    if (!damage->was_found) {
        damage->was_found = true;
        struct error ignored;
        DB_RUN(damage->db, "BEGIN IMMEDIATE");
        DB_RUN(damage->db, "UPDATE _store SET has_met_damage = 1");
        db_end(damage->db, &ignored);
    } else if (damage->task == TASK_EXPIRE && damage->bucket_id &&
               damage->bucket_id != damage->retried_bucket_id) {
        damage->retried_bucket_id = damage->bucket_id;
    } else if (damage->bucket_id && set_bucket_aside(damage)) {
        damage->skipped_buckets[damage->task]++;
        damage->has_expiry_skipped |= damage->task == TASK_EXPIRE;
    } else if (clock_monotonic_ms() >= damage->paused_until_ms[damage->task]) {
        pause_task(damage);
    } else {
        return false; /* The step failed before it started any task. */
    }
    return true;
}

void damage_log_skipped(struct damage *damage)
{
    for (size_t task = 0; task < TASK_COUNT; task++) {
        if (damage->skipped_buckets[task])
            log_warning("%s: skipped %zu buckets that are damaged", task_names[task],
                        damage->skipped_buckets[task]);
        damage->skipped_buckets[task] = 0;
    }
}

void damage_restore_buckets(struct db *db)
{
    struct error ignored;
    DB_RUN(db, "BEGIN IMMEDIATE");
    DB_RUN(db, "UPDATE _buckets SET ages_from = ages_from - ?1 WHERE ages_from > ?1 / 2",
           DB_INT(ASIDE_S));
    db_end(db, &ignored);
}
