#include "collector/store/directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"
#include "collector/store/tables/binary_table.h"
#include "shared/base/files.h"

bool store_has_collector(const char *data_dir)
{
    return lock_file_is_taken(data_dir);
}

bool store_is_migrating(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE DATABASE_MIGRATION_SUFFIX, data_dir);
    return access(path, F_OK) == 0 && store_has_collector(data_dir);
}

uint64_t store_size_bytes(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE, data_dir);
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    return (uint64_t)(database_file_bytes(path) + database_file_bytes(log_path));
}

bool store_each_missing_companion(const char *data_dir, missing_companion_visitor *visit,
                                  void *context, struct error *err)
{
    SCOPED(db) db = {.handle = database_open_reader(data_dir, err), .is_for_reports = true};
    if (!db.handle)
        return false;
    DB_RUN(&db, "BEGIN");
    sqlite3_stmt *query = binary_table_query_companions(&db);
    struct companion_record reference;
    for (const char *path; binary_table_next_companion(&db, query, &reference, &path);)
        visit(context, path, &reference.companion);
    return db_end(&db, err);
}

static bool is_same_file(const char *left, const char *right)
{
    struct stat a, b;
    return stat(left, &a) == 0 && stat(right, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static bool check_target(const char *path, const char *data_dir, struct error *err)
{
    static const char *const live_names[] = {DATABASE_FILE, DATABASE_FILE "-wal",
                                             DATABASE_FILE "-shm", DATABASE_LOCK_FILE};
    for (size_t i = 0; i < COUNT_OF(live_names); i++) {
        AUTO_FREE char *live_path = string_format("%s/%s", data_dir, live_names[i]);
        if (is_same_file(path, live_path))
            return error_set(err, ERROR_USAGE, "%s is part of the live database; name another file",
                             path);
    }
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return error_set(err, ERROR_USAGE, "%s is not a regular file; name the file to write",
                         path);
    /* SQLite would replay an existing write-ahead log into the backup, and so corrupt it. */
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    if (access(log_path, F_OK) == 0)
        return error_set(err, ERROR_INPUT,
                         "%s exists, so a database of that name may be in use; name another file",
                         log_path);
    return true;
}

/* SQLite's backup API copies pages without looking at them, so it copies damage too. quick_check
 * reads each page once, and leaves out the comparison of indexes with their tables. */
static bool verify_copy(sqlite3 *copy, struct error *err)
{
    sqlite3_stmt *check = NULL;
    bool has_result =
        sqlite3_prepare_v2(copy, "PRAGMA quick_check(1)", -1, &check, NULL) == SQLITE_OK &&
        sqlite3_step(check) == SQLITE_ROW;
    bool is_sound = has_result && strcmp(db_text(check, 0), "ok") == 0;
    if (!is_sound && (has_result || sqlite3_errcode(copy) == SQLITE_CORRUPT))
        error_set(err, ERROR_INPUT,
                  "the database is damaged, so no backup was written and any earlier one is kept; "
                  "run `farstack check --repair`");
    else if (!is_sound)
        database_error(copy, err);
    sqlite3_finalize(check);
    return is_sound;
}

/* Copies the database in a single step of SQLite's backup API. A backup in smaller steps would
 * start over each time the collector commits. */
static bool copy_database(sqlite3 *from, const char *path, struct error *err)
{
    sqlite3 *to = NULL;
    sqlite3_backup *backup = NULL;
    AUTO_CLOSE reading = lock_file_begin_read(from);
    bool ok = sqlite3_open_v2(path, &to, SQLITE_OPEN_READWRITE, NULL) == SQLITE_OK &&
              (backup = sqlite3_backup_init(to, "main", from, "main")) &&
              sqlite3_backup_step(backup, -1) == SQLITE_DONE;
    /* Leaving WAL mode makes the copy a single file, which can be read from a read-only place. */
    ok = sqlite3_backup_finish(backup) == SQLITE_OK && ok &&
         sqlite3_exec(to, "PRAGMA journal_mode = DELETE", NULL, NULL, NULL) == SQLITE_OK;
    if (!ok)
        database_error(to, err);
    file_close(&reading);
    ok = ok && verify_copy(to, err);
    sqlite3_close(to);
    return ok;
}

static bool write_backup(sqlite3 *db, const char *path, struct error *err)
{
    /* A relative path gets "./", or SQLite would take one that starts with "file:" for a URI. */
    AUTO_FREE char *partial = string_format("%s%s.partial-XXXXXX", *path == '/' ? "" : "./", path);
    AUTO_CLOSE fd = mkstemp(partial);
    if (fd < 0)
        return error_errno(err, "creating a file in its directory");
    bool ok = copy_database(db, partial, err) &&
              ((fsync(fd) == 0 && rename(partial, path) == 0) || error_errno(err, "saving it"));
    if (!ok)
        unlink(partial);
    return ok && file_sync_parent(path, err);
}

bool store_backup(const char *data_dir, const char *path, struct error *err)
{
    SCOPED(db) db = {.handle = database_open_any_release(data_dir, err)};
    if (!db.handle || !check_target(path, data_dir, err))
        return false;
    if (database_version(db.handle) == 0)
        return error_set(err, ERROR_INPUT,
                         "%s/" DATABASE_FILE " is empty, so no backup was written and any earlier "
                         "one is kept; if it held samples, restore a backup",
                         data_dir);
    return write_backup(db.handle, path, err) || error_wrap(err, "writing %s", path);
}
