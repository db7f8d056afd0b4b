/* A migration builds the new database in a file of its own, and only reads the old one meanwhile.
 * SQLite's backup API then copies it over the old one, in one transaction. Renaming the file would
 * save that copy, but would corrupt it if another program had the old one open. */
#include "collector/store/migrate/migrate.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "collector/store/migrate/version_1.h"
#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    STEPS_BETWEEN_POLLS = 1000,
};

static const int stop_signals[] = {SIGINT, SIGTERM};
static volatile sig_atomic_t stop_signal;

static void on_stop_signal(int number)
{
    stop_signal = number;
}

static int is_interrupted(void *context)
{
    (void)context;
    return stop_signal;
}

/* The new database is on the disk twice at the end, in its file and in the write-ahead log. It is
 * about a third as large as the old one, so room for the old one leaves a margin. */
static bool check_room(struct db *old, struct error *err)
{
    int64_t bytes = DB_RUN(old, "SELECT (page_count - freelist_count) * page_size FROM"
                                " pragma_page_count, pragma_freelist_count, pragma_page_size");
    return database_check_room(sqlite3_db_filename(old->handle, "main"), bytes, err);
}

static bool copy_over(sqlite3 *from, sqlite3 *to, struct error *err)
{
    sqlite3_backup *backup = sqlite3_backup_init(to, "main", from, "main");
    bool is_done = backup && sqlite3_backup_step(backup, -1) == SQLITE_DONE;
    if (sqlite3_backup_finish(backup) != SQLITE_OK)
        return database_error(to, err);
    return is_done || error_set(err, ERROR_BUSY,
                                "the database is locked; end the other program that writes to it");
}

static bool rebuild(sqlite3 *handle, const char *new_path, bool is_damaged, struct error *err)
{
    const char *path = sqlite3_db_filename(handle, "main");
    SCOPED(db) old = {.handle = database_open_any_version(path, err)};
    if (!old.handle || !check_room(&old, err))
        return false;
    SCOPED(db) new = {.handle = database_create_scratch(new_path, err)};
    if (!new.handle)
        return false;
    sqlite3_progress_handler(old.handle, STEPS_BETWEEN_POLLS, is_interrupted, NULL);
    return version_1_copy(&old, &new, is_damaged, err) && !stop_signal &&
           copy_over(new.handle, handle, err);
}

static bool migrate(sqlite3 *handle, bool is_damaged, struct error *err)
{
    const char *path = sqlite3_db_filename(handle, "main");
    AUTO_FREE char *new_path = string_format("%s" DATABASE_MIGRATION_SUFFIX, path);
    unlink(new_path); /* A migration that was killed has left it. */
    int version = database_version(handle);
    if (version == DATABASE_VERSION)
        return true;

    int64_t start_ms = clock_monotonic_ms();
    int64_t old_bytes = database_file_bytes(path) + database_file_bytes(database_log_path(handle));
    log_warning("migrating %s (%.1f MiB) from schema %d to %d; it is safe to interrupt this", path,
                (double)old_bytes / MIB, version, DATABASE_VERSION);
    bool ok = rebuild(handle, new_path, is_damaged, err);
    unlink(new_path);
    database_truncate_log(handle, NULL);
    log_progress_end();
    if (!ok && stop_signal) {
        error_set(err, ERROR_SYSTEM, "interrupted; the next start begins again");
        err->errno_value = EINTR;
    }
    if (!ok)
        return error_wrap(err, "migrating %s, which is unchanged", path);
    log_info("migrated in %.1f s; the database now has %.1f MiB",
             (double)(clock_monotonic_ms() - start_ms) / 1000,
             (double)database_file_bytes(path) / MIB);
    return true;
}

bool migrate_database(sqlite3 *handle, struct error *err)
{
    struct sigaction before[COUNT_OF(stop_signals)];
    struct sigaction action = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    stop_signal = 0;
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        sigaction(stop_signals[i], &action, &before[i]);
    bool ok = migrate(handle, false, err);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        sigaction(stop_signals[i], &before[i], NULL);
    if (ok && stop_signal) /* It came too late to interrupt anything. */
        raise(stop_signal);
    return ok;
}

bool migrate_damaged_database(sqlite3 *handle, struct error *err)
{
    return (database_version(handle) != 1 || version_1_mend(handle, err)) &&
           migrate(handle, true, err);
}
