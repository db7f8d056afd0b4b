/* Tells the time by which data may be deleted, without trusting a jump of the system's clock. */
#pragma once
#include <pthread.h>

#include "collector/store/sqlite/db.h"
#include "collector/store/warnings.h"

struct clock_guard {
    pthread_mutex_t lock; /* Guards this group of fields. */
    int64_t max_wait_ms;
    int64_t trusted_ms, read_at_ms; /* The trusted time, and CLOCK_BOOTTIME at that time. */
    /* How far the system's clock is ahead of the trusted time, or 0 if they agree, and for how long
     * a collector has seen that. */
    int64_t jump_ms, waited_ms;
    int64_t undone_jump_ms, undone_at_ms; /* The latest jump that did not last, and its end. */
    /* These stay set until clock_guard_tend has corrected the stored times. */
    bool has_undone, has_accepted;

    /* Only the writer thread uses these. */
    int64_t save_at_ms, saved_jump_ms, warned_jump_ms;
    int64_t last_bucket; /* The newest time bucket at the last call of clock_guard_tend. */
};

/* Resumes from what the database has saved. With a max_wait_ms of 0, every jump is accepted. */
void clock_guard_init(struct clock_guard *guard, struct db *db, int64_t max_wait_ms);
/* Warns of a jump, saves the state, and corrects the ages of what was stored during a jump. The
 * writer thread calls it between transactions, at least once a second. Returns the time to delete
 * by, which unlike clock_guard_now never runs ahead of those corrections. */
int64_t clock_guard_tend(struct clock_guard *guard, struct db *db, struct warnings *warnings);

/* Any thread may call these two, which implement store_now and store_date_batch. */
int64_t clock_guard_now(struct clock_guard *guard);
int64_t clock_guard_date_batch(struct clock_guard *guard, int64_t *skew_ms);
