/* A repair builds the new database in DIR/repair/, gives the damaged file a second name, and then
 * renames the new one over it. Before that it moves the write-ahead log's pages into the damaged
 * file and deletes the log, which would otherwise be replayed into the new database. */
#include "collector/store/repair.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/store/migrate/migrate.h"
#include "collector/store/migrate/version_1.h"
#include "collector/store/repair/reconcile.h"
#include "collector/store/repair/salvage.h"
#include "collector/store/repair/verify.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

static void add_fault(struct store_check *result, const char *text)
{
    ARRAY_PUSH(result->faults, string_copy(text));
}

/* Returns a connection that may fail at its first statement. */
static sqlite3 *open_for_check(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path =
        string_format("%s%s/" DATABASE_FILE, *data_dir == '/' ? "" : "./", data_dir);
    sqlite3 *handle = database_open_any_release(data_dir, err);
    if (handle || access(path, R_OK) != 0 || strstr(err->text, "newer release"))
        return handle;
    sqlite3_open_v2(path, &handle, SQLITE_OPEN_READONLY, NULL);
    return handle;
}

bool store_check(const char *data_dir, struct store_check *result, struct error *err)
{
    SCOPED(db) db = {.handle = open_for_check(data_dir, err)};
    if (!db.handle)
        return false;
    ANNOUNCE_READ(db.handle);
    DB_RUN(&db, "BEGIN");
    sqlite3_stmt *row = DB_QUERY(&db, "PRAGMA integrity_check(10)");
    while (db_step(&db, row)) {
        AUTO_FREE char *lines = string_copy(db_text(row, 0));
        for (char *rest = lines, *line; (line = strsep(&rest, "\n"));)
            if (strcmp(line, "ok") != 0 && !text_starts_with(line, "***"))
                add_fault(result, line);
    }
    if (DB_RUN(&db,
               "SELECT application_id != ? OR user_version < 1"
               " FROM pragma_application_id, pragma_user_version",
               DB_INT(DATABASE_APPLICATION_ID)))
        add_fault(result, "its header is not that of a farstack database");
    if (result->faults.count == 0) {
        const char *fault =
            database_version(db.handle) == 1 ? version_1_verify(&db) : store_verify(&db);
        if (fault && !db.failed)
            add_fault(result, fault);
    }
    row = DB_QUERY(&db, "SELECT DISTINCT sha256 FROM _files");
    while (db_step(&db, row))
        ARRAY_PUSH(result->files, string_copy(db_text(row, 0)));

    /* ERROR_INPUT is what a bad header, schema or value gives. */
    bool is_damaged =
        db.failed && (db.error.errno_value == EUCLEAN || db.error.kind == ERROR_INPUT);
    if (is_damaged) {
        db.error.text[strcspn(db.error.text, ";")] = '\0'; /* The caller gives the remedy. */
        add_fault(result, db.error.text);
    }
    return db_end(&db, err) || is_damaged ||
           error_wrap(err, "reading the database in %s", data_dir);
}

void store_check_deinit(struct store_check *result)
{
    ARRAY_EACH (fault, result->faults)
        free(*fault);
    ARRAY_EACH (name, result->files)
        free(*name);
    ARRAY_FREE(result->faults);
    ARRAY_FREE(result->files);
}

void repair_report_deinit(struct repair_report *report)
{
    ARRAY_EACH (table, report->tables)
        free(table->name);
    ARRAY_FREE(report->tables);
    free(report->damaged_path);
}

int store_lock_for_repair(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE, data_dir);
    struct stat database;
    if (stat(path, &database) != 0) {
        error_errno(err, "looking for the database %s", path);
        return -1;
    }
    AUTO_CLOSE fd = lock_file_take(data_dir, err);
    if (fd < 0 && err->kind == ERROR_BUSY)
        error_set(err, ERROR_BUSY, "a collector is using %s; stop it before a repair", data_dir);
    /* If root has just created the file, the collector's user must still be able to open it. */
    if (fd >= 0 && geteuid() == 0 && fchown(fd, database.st_uid, database.st_gid) != 0) {
        error_errno(err, "giving the lock file to the database's owner");
        return -1;
    }
    return file_take(&fd);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_tree(const char *path)
{
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

/* Creates the tables as release 1 did, without the views, which the migration replaces. */
static bool create_first_model(const char *path, struct error *err)
{
    SCOPED(db) db = {0};
    AUTO_FREE char *script = string_format(
        "PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA synchronous = OFF;"
        "BEGIN; %s; PRAGMA user_version = 1; COMMIT",
        schema_version_1[0]);
    return (sqlite3_open(path, &db.handle) == SQLITE_OK &&
            sqlite3_exec(db.handle, script, NULL, NULL, NULL) == SQLITE_OK) ||
           database_error(db.handle, err);
}

static bool build(int damaged_fd, const char *work_dir, const char *path,
                  struct repair_report *report, struct error *err)
{
    AUTO_FREE char *model_path = string_format("%s/" DATABASE_FILE, work_dir);
    sqlite3 *model =
        file_make_dirs(work_dir, 0700, err) ? database_open_writer(work_dir, err) : NULL;
    if (!model)
        return false;
    sqlite3_close(model);
    AUTO_FREE char *first_model_path = string_format("%s/first.db", work_dir);
    if (!create_first_model(first_model_path, err))
        return false;

    SCOPED(db) db = {0};
    if (sqlite3_open(path, &db.handle) != SQLITE_OK)
        return database_error(db.handle, err);
    db_define_functions(db.handle);
    SCOPED(raw_file) damaged = {0};
    raw_file_init(&damaged, damaged_fd);
    if (!salvage(&damaged, db.handle, (const char *[]){model_path, first_model_path, NULL}, report,
                 err))
        return false;
    /* An earlier schema is copied as it is, and mended in the present one. */
    return migrate_damaged_database(db.handle, err) && store_reconcile(&db, report, err);
}

/* Gives the damaged file a name that no other has. A repair that was killed may have done so. */
static bool keep_aside(const char *path, const struct stat *damaged, struct repair_report *report,
                       struct error *err)
{
    for (int number = 1;; number++) {
        free(report->damaged_path);
        report->damaged_path = string_format("%s.damaged-%d", path, number);
        struct stat other;
        if (link(path, report->damaged_path) == 0)
            return true;
        if (errno != EEXIST)
            return error_errno(err, "creating %s", report->damaged_path);
        if (lstat(report->damaged_path, &other) == 0 && other.st_ino == damaged->st_ino)
            return true;
    }
}

static bool replace(const char *path, const char *new_path, const struct stat *damaged,
                    struct repair_report *report, struct error *err)
{
    AUTO_CLOSE fd = open(new_path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || (geteuid() == 0 && fchown(fd, damaged->st_uid, damaged->st_gid) != 0) ||
        fchmod(fd, damaged->st_mode & 0777) != 0 || fsync(fd) != 0)
        return error_errno(err, "saving %s", new_path);
    static const char *const suffixes[] = {"-wal", "-shm", "-journal"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        AUTO_FREE char *companion = string_format("%s%s", path, suffixes[i]);
        if (unlink(companion) != 0 && errno != ENOENT)
            return error_errno(err, "deleting %s", companion);
    }
    return keep_aside(path, damaged, report, err) && file_sync_parent(path, err) &&
           (rename(new_path, path) == 0 || error_errno(err, "replacing it")) &&
           file_sync_parent(path, err);
}

bool store_repair(const char *data_dir, struct repair_report *report, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE, data_dir);
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    /* A relative path gets "./", or SQLite would take one that starts with "file:" for a URI. */
    AUTO_FREE char *work_dir = string_format("%s%s/repair", *data_dir == '/' ? "" : "./", data_dir);
    AUTO_FREE char *new_path = string_format("%s/new.db", work_dir);
    AUTO_CLOSE fd = open(path, O_RDWR | O_CLOEXEC);
    struct stat damaged;
    if (fd < 0 || fstat(fd, &damaged) != 0)
        return error_errno(err, "opening %s", path);
    /* Every connection to a database in WAL mode holds a lock on some of its bytes. */
    if (fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0)
        return error_set(err, ERROR_BUSY, "another program has %s open; end it first", path);

    remove_tree(work_dir);
    bool ok = database_check_room(path, damaged.st_size + database_file_bytes(log_path), err) &&
              raw_file_apply_log(fd, log_path, err) && build(fd, work_dir, new_path, report, err) &&
              replace(path, new_path, &damaged, report, err);
    remove_tree(work_dir);
    return ok || error_wrap(err, "repairing %s", path);
}
