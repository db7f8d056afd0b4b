/* Gets the upkeep past a damaged page, which would otherwise fail the same step for ever.
 *
 * After a task has met damage, it works on one time bucket at a time. A bucket that then fails is
 * set aside, by making it look younger than all others until the next start. A task that has no
 * buckets, or that fails on too many of them, is paused so that the other tasks can run. For
 * --retention no number is too many, since it deletes nothing newer in their place. Only the writer
 * thread uses this. */
#pragma once
#include "collector/store/sqlite/db.h"
#include "collector/store/warnings.h"

enum upkeep_task {
    TASK_EXPIRE,
    TASK_EVICT,
    TASK_ROLL_UP,
    TASK_THIN,
    TASK_VACUUM,
    TASK_SWEEP,
    TASK_RECEIPTS,
    TASK_BINARIES,
    TASK_COUNT,
};

/* Set the first two fields, which are borrowed, and zero the rest. */
struct damage {
    struct db *db;
    struct warnings *warnings;
    bool was_found;
    enum upkeep_task task; /* The task that was started last. */
    int64_t bucket_id;     /* The only time bucket that it works on, or 0. */
    int64_t paused_until_ms[TASK_COUNT];
    size_t skipped_buckets[TASK_COUNT]; /* Those set aside since the last log message. */
    bool has_expiry_skipped;
    /* Expiry tries this bucket once more, and leaves its rows of _chunks behind. Deleting them also
     * fails if only a neighbouring page is damaged, as SQLite merges a sparse page with that. */
    int64_t retried_bucket_id;
};

/* Returns whether the task may run now. If so, a failure of the step is blamed on it. */
bool damage_start_task(struct damage *damage, enum upkeep_task task);
/* A task that takes buckets oldest first calls this with the latest ages_from that it would take.
 * Once damage has been found, the result is lowered to that of the first bucket. A rollup passes
 * its width, and other tasks pass 0. */
int64_t damage_limit_cutoff(struct damage *damage, int64_t cutoff, int64_t width_s);

/* Warns if the error of any write comes from damage, and returns whether it does. */
bool damage_note(struct warnings *warnings, const struct error *err);
/* Call it outside a transaction after a step has failed. Returns whether the next step will do
 * something else. */
bool damage_get_past(struct damage *damage, const struct error *err);
/* Call it outside a transaction after storing has met damage. From then until a repair, known
 * locations and names are not looked up on the disk, but stored again, and the summary is broken.
 * Returns false if that was already so. */
bool damage_bypass_indexes(struct db *db);
/* Warns if an earlier collector has met damage that is not repaired. */
void damage_recall(struct damage *damage);
/* Logs how many buckets each task has set aside since the last call. */
void damage_log_skipped(struct damage *damage);
/* Gives the buckets that were set aside their real age back. Call it outside a transaction. */
void damage_restore_buckets(struct db *db);
