/* The trusted time advances with CLOCK_BOOTTIME, which nobody can set, and follows the system's
 * clock as long as the two agree within a minute. A larger difference is a jump. During a jump the
 * earlier of the two times is used, so data goes on aging but never ages early.
 *
 * The trusted time is saved with the boot's id and the uptime, so a restart within one boot knows
 * exactly how long it took. After a reboot, a wrong clock cannot be told from a long stop, so a gap
 * of over an hour counts as a jump.
 *
 * A jump that lasts is the truth, and is accepted after a wait that grows with the harm that it
 * could do. Only the time in which a collector runs counts, so restarts neither shorten the wait
 * nor start it over. */
#include "collector/store/upkeep/clock_guard.h"

#include <sys/sysinfo.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    MINUTE_MS = 60 * 1000,
    HOUR_MS = 60 * MINUTE_MS,
    DAY_MS = 24 * HOUR_MS,
    TOLERANCE_MS = MINUTE_MS,
    MAX_REBOOT_MS = HOUR_MS,
    WAIT_SHARE = 30, /* The wait is 1/30 of the jump, within MIN_WAIT_MS and --clock-wait. */
    MIN_WAIT_MS = 10 * MINUTE_MS,
    /* For this long after a jump is undone, agents may still report the skew that it gave them. */
    STALE_SKEW_MS = HOUR_MS,
    SAVE_GAP_MS = 5 * MINUTE_MS,
    SAVE_GAP_IN_JUMP_MS = 1000,
};

static int64_t wait_ms(const struct clock_guard *guard)
{
    return MIN(MAX(llabs(guard->jump_ms) / WAIT_SHARE, MIN_WAIT_MS), guard->max_wait_ms);
}

/* The margin is wide because a reboot during a jump adds the time of the stop to the jump. */
static bool is_about(int64_t difference_ms, int64_t jump_ms)
{
    return jump_ms != 0 && llabs(difference_ms - jump_ms) <= llabs(jump_ms) / 4;
}

/* Compares the clocks and updates the state. The caller holds the lock. */
static void observe(struct clock_guard *guard)
{
    int64_t boot_ms = clock_read_ns(CLOCK_BOOTTIME) / NS_PER_MS, wall_ms = clock_wall_ms();
    int64_t elapsed_ms = boot_ms - guard->read_at_ms;
    guard->read_at_ms = boot_ms;
    guard->trusted_ms += elapsed_ms;
    int64_t ahead_ms = wall_ms - guard->trusted_ms;

    guard->waited_ms = is_about(ahead_ms, guard->jump_ms) ? guard->waited_ms + elapsed_ms : 0;
    if (guard->jump_ms && !is_about(ahead_ms, guard->jump_ms)) {
        guard->undone_jump_ms = guard->jump_ms;
        guard->undone_at_ms = boot_ms;
        guard->has_undone = true;
    }
    guard->jump_ms = llabs(ahead_ms) > TOLERANCE_MS ? ahead_ms : 0;
    if (guard->jump_ms && guard->waited_ms >= wait_ms(guard)) {
        guard->jump_ms = guard->waited_ms = 0;
        guard->has_accepted = true;
    }
    if (!guard->jump_ms)
        guard->trusted_ms = wall_ms;
}

/* Sets *uptime_s, and returns the id of this boot, or NULL if that is unknown. */
static char *read_boot(int64_t *uptime_s)
{
    struct sysinfo system = {0};
    sysinfo(&system);
    *uptime_s = system.uptime;
    return file_read_line("/proc/sys/kernel/random/boot_id");
}

void clock_guard_init(struct clock_guard *guard, struct db *db, int64_t max_wait_ms)
{
    *guard = (struct clock_guard){PTHREAD_MUTEX_INITIALIZER, max_wait_ms};
    int64_t uptime_s, stopped_s = -1;
    AUTO_FREE char *boot_id = read_boot(&uptime_s);
    struct error ignored; /* Damage is reported by the writes that meet it. */
    DB_RUN(db, "BEGIN");
    sqlite3_stmt *query = DB_QUERY(
        db, "SELECT trusted_ms, jump_ms, waited_ms, iif(boot_id = ?, ? - uptime, -1) FROM _clock",
        DB_TEXT(boot_id), DB_INT(uptime_s));
    bool was_saved =
        DB_FETCH(db, query, &guard->trusted_ms, &guard->jump_ms, &guard->waited_ms, &stopped_s);
    db_end(db, &ignored);
    DB_RUN(db, "BEGIN");
    if (!was_saved) /* Release 1 and `farstack record` save no time. */
        guard->trusted_ms = DB_RUN(db, "SELECT max(last_seen) * 1000 FROM _hosts");
    guard->last_bucket = DB_RUN(db, "SELECT max(id) FROM _buckets");
    db_end(db, &ignored);

    int64_t gap_ms = clock_wall_ms() - guard->trusted_ms;
    if (stopped_s >= 0)
        guard->trusted_ms += stopped_s * 1000;
    else if (!guard->trusted_ms || (gap_ms >= 0 && gap_ms <= MAX_REBOOT_MS))
        guard->trusted_ms += gap_ms;
    guard->read_at_ms = clock_read_ns(CLOCK_BOOTTIME) / NS_PER_MS;
}

static int64_t earlier_time_s(const struct clock_guard *guard)
{
    return (guard->trusted_ms + MIN(guard->jump_ms, 0)) / 1000;
}

int64_t clock_guard_now(struct clock_guard *guard)
{
    HOLD_LOCK(&guard->lock);
    observe(guard);
    return earlier_time_s(guard);
}

int64_t clock_guard_date_batch(struct clock_guard *guard, int64_t *skew_ms)
{
    HOLD_LOCK(&guard->lock);
    observe(guard);
    int64_t arrival_ms = guard->trusted_ms + guard->jump_ms;
    if (is_about(-*skew_ms, guard->jump_ms)) {
        arrival_ms += *skew_ms;
        *skew_ms = 0;
    } else if (is_about(-*skew_ms, guard->undone_jump_ms) &&
               guard->read_at_ms - guard->undone_at_ms < STALE_SKEW_MS) {
        *skew_ms = 0;
    }
    return arrival_ms / 1000;
}

/* While the clock is behind, new buckets look old, and would be evicted first and expire when the
 * clock is put right. This makes those since the last call age from the trusted time. */
static void protect_new_buckets(struct db *db, const struct clock_guard *state, int64_t jump_ms)
{
    if (jump_ms < 0)
        DB_RUN(db,
               "UPDATE _buckets SET ages_from = ?1 WHERE id > ?2"
               " AND abs(ages_from - ?1 - ?3) <= abs(?3) / 4",
               DB_INT(state->trusted_ms / 1000), DB_INT(state->last_bucket),
               DB_INT(jump_ms / 1000));
}

/* Corrects the times that decide what is deleted. The times of samples stay as they were stored. */
static void correct_ages(struct db *db, const struct clock_guard *state)
{
    struct db_value now = DB_INT((state->trusted_ms + MAX(state->jump_ms, 0)) / 1000);
    if (state->has_undone && state->undone_jump_ms < 0) {
        struct db_value jump = DB_INT(state->undone_jump_ms / 1000);
        protect_new_buckets(db, state, state->undone_jump_ms);
        DB_RUN(db, "UPDATE _received SET time = min(time - ?, ?)", jump, now);
        DB_RUN(db, "UPDATE _imported_parts SET time = min(time - ?, ?)", jump, now);
        DB_RUN(db, "UPDATE _binaries SET changed_at = min(changed_at - ?, ?)", jump, now);
    }
    /* This reverses the next statement, if the clock was wrong when that last ran. */
    if (state->has_accepted)
        DB_RUN(db, "UPDATE _buckets SET ages_from = max(time + duration, imported_at)"
                   " WHERE ages_from < max(time, imported_at - 3600)");
    /* Whatever is dated in the future would outlive the retention and all newer samples. */
    DB_RUN(db, "UPDATE _buckets SET ages_from = ?1 WHERE ages_from - duration > ?1", now);
    DB_RUN(db,
           "UPDATE _hosts SET last_seen = ?1, running_seen = min(running_seen, ?1) WHERE last_seen "
           "> ?1",
           now);
    DB_RUN(db, "UPDATE _runs SET last_seen = ?1 WHERE last_seen > ?1", now);
    DB_RUN(db, "UPDATE _runtimes SET last_seen = ?1, since = min(since, ?1) WHERE last_seen > ?1",
           now);
}

static bool save(struct clock_guard *guard, struct db *db, const struct clock_guard *state)
{
    int64_t uptime_s;
    AUTO_FREE char *boot_id = read_boot(&uptime_s);
    DB_RUN(db, "BEGIN IMMEDIATE");
    protect_new_buckets(db, state, state->jump_ms);
    if (state->has_undone || state->has_accepted)
        correct_ages(db, state);
    DB_RUN(db, "REPLACE INTO _clock VALUES (1, ?, ?, ?, ?, ?)", DB_INT(state->trusted_ms),
           DB_INT(state->jump_ms), DB_INT(state->waited_ms), DB_TEXT(boot_id), DB_INT(uptime_s));
    int64_t last_bucket = DB_RUN(db, "SELECT max(id) FROM _buckets");
    struct error err;
    if (!db_end(db, &err)) {
        log_debug("saving the trusted time: %s", err.text);
        return false;
    }
    guard->last_bucket = last_bucket;
    return true;
}

static char *format_duration(int64_t ms)
{
    if (ms >= (int64_t)2 * DAY_MS)
        return string_format("%.1f days", (double)ms / DAY_MS);
    return ms >= (int64_t)2 * HOUR_MS ? string_format("%.1f hours", (double)ms / HOUR_MS)
                                      : string_format("%.1f minutes", (double)ms / MINUTE_MS);
}

static void report(struct clock_guard *guard, const struct clock_guard *state,
                   struct warnings *warnings)
{
    if (!state->jump_ms) /* upkeep.c sets this warning, which must not outlast the jump. */
        warnings_clear(warnings, WARNING_RETENTION_HELD);
    if (!is_about(state->jump_ms, guard->warned_jump_ms) &&
        warnings_clear(warnings, WARNING_CLOCK) && !state->jump_ms)
        log_info("%s", state->has_accepted ? "the clock has kept its new time, and is trusted again"
                                           : "the clock is back, and is trusted again");
    guard->warned_jump_ms = state->jump_ms;
    if (!state->jump_ms)
        return;
    AUTO_FREE char *jump = format_duration(llabs(state->jump_ms));
    AUTO_FREE char *left = format_duration(wait_ms(state) - state->waited_ms);
    warnings_set(warnings, WARNING_CLOCK,
                 "the clock has jumped %s %s, so nothing is deleted or merged early by it; if it "
                 "is wrong, correct it; if it is right, wait %s, or restart once with "
                 "--clock-wait 0",
                 jump, state->jump_ms > 0 ? "ahead (or the machine was off for that long)" : "back",
                 left);
}

int64_t clock_guard_tend(struct clock_guard *guard, struct db *db, struct warnings *warnings)
{
    /* The work is done on a copy, so that no other thread has to wait for the disk. */
    pthread_mutex_lock(&guard->lock);
    observe(guard);
    struct clock_guard state = *guard;
    guard->has_undone = guard->has_accepted = false;
    pthread_mutex_unlock(&guard->lock);
    report(guard, &state, warnings);

    bool has_changed =
        state.has_undone || state.has_accepted || (state.jump_ms && !guard->saved_jump_ms);
    if (!has_changed && clock_monotonic_ms() < guard->save_at_ms)
        return earlier_time_s(&state);
    guard->save_at_ms = clock_monotonic_ms() + (state.jump_ms ? SAVE_GAP_IN_JUMP_MS : SAVE_GAP_MS);
    guard->saved_jump_ms = state.jump_ms;
    if (save(guard, db, &state))
        return earlier_time_s(&state);
    HOLD_LOCK(&guard->lock);
    guard->has_undone |= state.has_undone;
    guard->has_accepted |= state.has_accepted;
    return earlier_time_s(&state) + (state.has_undone ? MIN(state.undone_jump_ms, 0) / 1000 : 0);
}
