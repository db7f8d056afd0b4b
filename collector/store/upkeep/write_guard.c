#include "collector/store/upkeep/write_guard.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    GAP_MS = 500,
    /* A warning lasts this long after a failure, so that a disk that fails only some writes does
     * not look healthy between them. */
    FAILING_MS = 3000,
    TRIAL_BYTES = 256 * KIB,
};

static const char *path_of(const struct write_guard *guard)
{
    return sqlite3_db_filename(guard->db->handle, "main");
}

static void warn_of_failure(struct write_guard *guard, const char *cause)
{
    guard->failed_ms = clock_monotonic_ms();
    warnings_set(guard->warnings, WARNING_WRITES_FAILING,
                 "%s cannot be written, so agents have to keep their samples: %s", path_of(guard),
                 cause);
}

void write_guard_note_failure(struct write_guard *guard, const struct error *err)
{
    /* ERROR_INPUT is the fault of one job, and tend_lock sees the cause of ERROR_BUSY. */
    if (err->kind == ERROR_SYSTEM && err->errno_value != ENOSPC && err->errno_value != EUCLEAN)
        warn_of_failure(guard, err->text);
}

void write_guard_note_commit(struct write_guard *guard)
{
    guard->locked_ms = 0;
    if (warnings_clear(guard->warnings, WARNING_LOCKED))
        log_info("the database is no longer locked");
}

/* A lock that ends before a transaction gives up waiting for it does no harm. */
static void tend_lock(struct write_guard *guard)
{
    SCOPED_BUFFER holder = {0};
    wal_guard_name_writer(guard->wal, &holder);
    if (holder.size == 0)
        write_guard_note_commit(guard);
    else if (!guard->locked_ms)
        guard->locked_ms = clock_monotonic_ms();
    else if (clock_monotonic_ms() - guard->locked_ms >= DATABASE_BUSY_TIMEOUT_MS)
        warnings_set(guard->warnings, WARNING_LOCKED,
                     "the database is locked by %s, so agents have to keep their samples; end "
                     "that program's transaction",
                     buffer_string(&holder));
}

/* Writes as much to the log as a batch would, and rolls that back. It then writes the schema's
 * version again, because only a commit syncs the log. */
static bool can_write(struct db *db)
{
    DB_RUN(db, "BEGIN IMMEDIATE");
    DB_RUN(db, "SAVEPOINT trial");
    DB_RUN(db, "UPDATE _forwarding SET last_error = hex(zeroblob(?))", DB_INT(TRIAL_BYTES / 2));
    bool is_written = !db->failed && sqlite3_db_cacheflush(db->handle) == SQLITE_OK;
    DB_RUN(db, "ROLLBACK TO trial");
    AUTO_FREE char *sql = string_format("PRAGMA user_version = %d", DATABASE_VERSION);
    is_written =
        is_written && !db->failed && sqlite3_exec(db->handle, sql, NULL, NULL, NULL) == SQLITE_OK;
    struct error ignored;
    return db_end(db, &ignored) && is_written;
}

/* Returns whether the file beside the database is no longer the one that the first call found. */
static bool is_replaced(const struct write_guard *guard, const char *suffix, uint64_t *inode)
{
    AUTO_FREE char *path = string_format("%s%s", path_of(guard), suffix);
    struct stat status;
    if (stat(path, &status) != 0)
        return errno == ENOENT && *inode;
    if (!*inode)
        *inode = status.st_ino;
    return status.st_ino != *inode;
}

static void tend_disk(struct write_guard *guard)
{
    /* SQLite goes on writing to a deleted file, and all that would be lost at the next start. */
    int has_moved = 0;
    sqlite3_file_control(guard->db->handle, "main", SQLITE_FCNTL_HAS_MOVED, &has_moved);
    if (has_moved) {
        guard->failed_ms = clock_monotonic_ms();
        warnings_set(guard->warnings, WARNING_WRITES_FAILING,
                     "%s has been deleted or replaced, so new samples will be lost; put it back, "
                     "or restart the collector",
                     path_of(guard));
    } else if (is_replaced(guard, "-wal", &guard->log_inode) ||
               is_replaced(guard, "-shm", &guard->index_inode)) {
        guard->failed_ms = clock_monotonic_ms();
        warnings_set(guard->warnings, WARNING_WRITES_FAILING,
                     "the -wal or -shm file of %s has been deleted or replaced, so a crash would "
                     "lose samples; stop the collector with SIGTERM, and start it again",
                     path_of(guard));
    } else if (access(path_of(guard), W_OK) != 0 && errno == EROFS) {
        warn_of_failure(guard, "its file system has become read-only; check the disk");
    } else if (warnings_has(guard->warnings, WARNING_WRITES_FAILING) && !guard->locked_ms &&
               clock_monotonic_ms() - guard->failed_ms >= FAILING_MS && can_write(guard->db)) {
        warnings_clear(guard->warnings, WARNING_WRITES_FAILING);
        log_info("the database can be written again");
    }
}

void write_guard_tend(struct write_guard *guard)
{
    if (clock_monotonic_ms() < guard->due_ms)
        return;
    guard->due_ms = clock_monotonic_ms() + GAP_MS;
    tend_lock(guard);
    tend_disk(guard);
}
