/* SQLite copies the log into the database only as far as the oldest snapshot in use, and starts the
 * log over only at a moment when no reader uses it (walCheckpoint and walRestartLog in its wal.c).
 * Readers that overlap never leave such a moment, however short each one is.
 *
 * So when the log is too large, the writer asks new readers to wait, through the lock file, and
 * goes on storing. Once the earlier readers have finished, it empties the log and lets the others
 * in. The log thus exceeds its limit by about what is written during the longest read. The namer
 * and the forwarder are not asked, because their reads are short and have gaps.
 *
 * Making readers wait is useless while one very long read is in the way, or one by another program.
 * The writer then gives up until that read has ended, and is more patient the next time. It names
 * the reader in a warning, and if the log becomes huge it stops the product's own SQL queries. */
#include "collector/store/upkeep/wal_guard.h"

#include <fcntl.h>
#include <inttypes.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    LOG_SHARE = 8, /* The log gets 1/8 of --max-size. */
    MAX_BUDGET_BYTES = 64 * MIB,
    MAX_STOP_BYTES = GIB,
    RETRY_MS = 200,
    RETRY_WHILE_WAITING_MS = 20,
    FIRST_PATIENCE_MS = 10000,
    /* If the log stays in use for this long without one of our readers, the reader is not ours. */
    OUTSIDER_MS = 500,
    WARN_AFTER_MS = 5000,
    /* The writer locks the first of these bytes of the -shm file, and a reader one of the others:
     * https://sqlite.org/walformat.html */
    WRITE_LOCK_OFFSET = 120,
    READ_LOCKS_OFFSET = 123,
    READ_LOCK_COUNT = 5,
};

void wal_guard_init(struct wal_guard *guard, sqlite3 *handle, int lock_fd,
                    struct warnings *warnings)
{
    *guard = (struct wal_guard){handle,
                                warnings,
                                lock_fd,
                                .index_fd = -1,
                                .budget_bytes = MAX_BUDGET_BYTES,
                                .stop_bytes = MAX_STOP_BYTES};
}

void wal_guard_deinit(struct wal_guard *guard)
{
    if (guard->handle)
        file_close(&guard->index_fd);
}

void wal_guard_limit(struct wal_guard *guard, uint64_t max_bytes)
{
    if (!max_bytes)
        return;
    guard->stop_bytes = (int64_t)MIN(MAX(max_bytes / 2, MAX_BUDGET_BYTES), MAX_STOP_BYTES);
    guard->budget_bytes = (int64_t)MIN(max_bytes / LOG_SHARE, MAX_BUDGET_BYTES);
    sqlite3_wal_autocheckpoint(guard->handle, (int)(guard->budget_bytes / 4 / DATABASE_PAGE_BYTES));
    AUTO_FREE char *sql =
        string_format("PRAGMA journal_size_limit = %" PRId64, guard->budget_bytes);
    sqlite3_exec(guard->handle, sql, NULL, NULL, NULL);
}

static void make_readers_wait(struct wal_guard *guard, bool must_wait)
{
    guard->waiting_ms = guard->own_read_ms = must_wait ? clock_monotonic_ms() : 0;
    lock_file_signal(guard->lock_fd, SIGNAL_WAIT, must_wait);
}

/* Lists other processes that have locked those bytes. The kernel tells of one for each byte. */
static void name_holders(struct wal_guard *guard, int offset, int count, struct buffer *names)
{
    AUTO_FREE char *path = string_format("%s-shm", sqlite3_db_filename(guard->handle, "main"));
    if (guard->index_fd < 0)
        guard->index_fd = open(path, O_RDONLY | O_CLOEXEC);
    for (int i = 0; i < count; i++) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = offset + i, .l_len = 1};
        if (fcntl(guard->index_fd, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
            continue;
        AUTO_FREE char *comm = file_read_line("/proc/%d/comm", lock.l_pid);
        AUTO_FREE char *name = lock.l_pid > 0
                                   ? string_format("pid %d (%s)", lock.l_pid, comm ?: "unknown")
                                   : string_copy("a process in another PID namespace");
        if (!strstr(buffer_string(names), name))
            buffer_printf(names, "%s%s", names->size ? ", " : "", name);
    }
}

void wal_guard_name_writer(struct wal_guard *guard, struct buffer *name)
{
    name_holders(guard, WRITE_LOCK_OFFSET, 1, name);
}

static void warn(struct wal_guard *guard, int64_t bytes)
{
    SCOPED_BUFFER names = {0};
    name_holders(guard, READ_LOCKS_OFFSET, READ_LOCK_COUNT, &names);
    if (names.size > 0)
        warnings_set(guard->warnings, WARNING_LOG_PINNED,
                     "a reader pins the write-ahead log (" DATABASE_FILE "-wal), which has grown "
                     "to %.1f MiB: %s; end its query or transaction, or let it read a copy from "
                     "`farstack backup`",
                     (double)bytes / MIB, buffer_string(&names));
}

static void finish(struct wal_guard *guard)
{
    if (!guard->due_ms)
        return;
    guard->due_ms = 0;
    make_readers_wait(guard, false);
    lock_file_signal(guard->lock_fd, SIGNAL_STOP, false);
    if (warnings_clear(guard->warnings, WARNING_LOG_PINNED))
        log_info("the write-ahead log is no longer pinned, and has been emptied");
}

void wal_guard_tend(struct wal_guard *guard)
{
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms < guard->due_ms)
        return;
    int64_t bytes = database_file_bytes(database_log_path(guard->handle));
    int copied_frames = 0;
    if (bytes <= guard->budget_bytes / 2 || database_truncate_log(guard->handle, &copied_frames)) {
        finish(guard);
        return;
    }
    if (!guard->due_ms) {
        guard->oversized_ms = now_ms;
        guard->patience_ms = FIRST_PATIENCE_MS;
        guard->copied_frames = INT32_MIN;
    }

    bool has_own_reader = lock_file_has_signal(guard->lock_fd, SIGNAL_READING);
    if (has_own_reader)
        guard->own_read_ms = now_ms;
    if (!guard->waiting_ms) {
        /* The checkpoint advances when the oldest reader has finished. */
        if (has_own_reader && copied_frames > guard->copied_frames)
            make_readers_wait(guard, true);
    } else if (now_ms - guard->waiting_ms >= guard->patience_ms ||
               now_ms - guard->own_read_ms >= OUTSIDER_MS) {
        if (has_own_reader)
            guard->patience_ms = MIN(2 * guard->patience_ms, MAX_READER_WAIT_MS);
        guard->copied_frames = copied_frames;
        make_readers_wait(guard, false);
    }
    guard->due_ms = now_ms + (guard->waiting_ms ? RETRY_WHILE_WAITING_MS : RETRY_MS);
    lock_file_signal(guard->lock_fd, SIGNAL_STOP, bytes > guard->stop_bytes);

    /* A backup or a long report that leaves the log within its budget is no cause for alarm. */
    if (now_ms - guard->oversized_ms >= WARN_AFTER_MS && !guard->waiting_ms &&
        (!has_own_reader || bytes > guard->budget_bytes))
        warn(guard, bytes);
}
