#include "collector/store/database.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "shared/base/buffer.h"
#include "shared/base/files.h"

extern const char *const schema_migrations[];

enum {
    APPLICATION_ID = 0x46535441, /* "FSTA" */
    BUSY_TIMEOUT_MS = 5000,
};

/* The first two take effect only in an empty file, and so must come before WAL. */
static const char writer_pragmas[] = "PRAGMA page_size = 4096;"
                                     "PRAGMA auto_vacuum = INCREMENTAL;"
                                     "PRAGMA journal_mode = WAL;"
                                     "PRAGMA synchronous = FULL;"
                                     "PRAGMA secure_delete = OFF;"
                                     "PRAGMA temp_store = MEMORY;"
                                     "PRAGMA cache_size = -32768;"
                                     "PRAGMA wal_autocheckpoint = 4096;"
                                     "PRAGMA journal_size_limit = 67108864;";

bool database_error(sqlite3 *db, struct error *err)
{
    const char *cause = sqlite3_errmsg(db);
    switch (sqlite3_errcode(db) & 0xff) {
    case SQLITE_FULL:
        return error_set(err, ERROR_SYSTEM, "%s; free some space on its file system", cause);
    case SQLITE_IOERR:
        return error_set(err, ERROR_SYSTEM, "%s; check the disk, its free space and quotas", cause);
    case SQLITE_CANTOPEN:
    case SQLITE_READONLY:
        return error_set(err, ERROR_SYSTEM,
                         "%s; check the permissions of the directory and its files", cause);
    case SQLITE_BUSY:
        return error_set(err, ERROR_BUSY, "%s; end the other program that writes to it", cause);
    case SQLITE_CORRUPT:
        return error_set(err, ERROR_SYSTEM, "%s; restore a backup or use a new directory", cause);
    case SQLITE_NOTADB:
        return error_set(err, ERROR_INPUT, "not a farstack database; use another --data directory");
    case SQLITE_NOMEM:
        return error_set(err, ERROR_SYSTEM, "%s", cause);
    default:
        return error_set(err, ERROR_INPUT, "%s", cause);
    }
}

static bool execute(sqlite3 *db, const char *sql, struct error *err)
{
    return sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK || database_error(db, err);
}

/* Runs a query that gives one row of integers. */
static bool read_integers(sqlite3 *db, const char *sql, int64_t *values, int count,
                          struct error *err)
{
    sqlite3_stmt *query = NULL;
    bool ok = sqlite3_prepare_v2(db, sql, -1, &query, NULL) == SQLITE_OK &&
              sqlite3_step(query) == SQLITE_ROW;
    if (!ok)
        database_error(db, err);
    for (int i = 0; i < count; i++)
        values[i] = ok ? sqlite3_column_int64(query, i) : 0;
    sqlite3_finalize(query);
    return ok;
}

static int current_version(void)
{
    int version = 0;
    while (schema_migrations[version])
        version++;
    return version;
}

/* Gives the number of migrations that have run, which is 0 for an empty file. */
static bool read_version(sqlite3 *db, int *version, struct error *err)
{
    int64_t values[3];
    if (!read_integers(db,
                       "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
                       " FROM pragma_application_id, pragma_user_version",
                       values, COUNT_OF(values), err))
        return false;
    *version = (int)values[1];
    bool is_empty = values[0] == 0 && *version == 0 && values[2] == 0;
    if (!is_empty && (values[0] != APPLICATION_ID || *version < 1))
        return error_set(err, ERROR_INPUT, "not a farstack database; use another --data directory");
    if (*version > current_version())
        return error_set(err, ERROR_INPUT,
                         "written by a newer release of farstack (schema %d, and this one knows "
                         "%d); upgrade farstack or use another --data directory",
                         *version, current_version());
    return true;
}

/* Opens by URI, so the path is escaped. */
static sqlite3 *open_file(const char *path, const char *parameters, int *version, struct error *err)
{
    SCOPED_BUFFER uri = {0};
    buffer_append_string(&uri, path[0] == '/' ? "file://" : "file:");
    for (const char *c = path; *c; c++)
        buffer_printf(&uri, strchr("%?#", *c) ? "%%%02x" : "%c", *c);
    buffer_printf(&uri, "?%s", parameters);

    sqlite3 *db = NULL;
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX;
    if (sqlite3_open_v2(buffer_string(&uri), &db, flags, NULL) == SQLITE_OK) {
        sqlite3_busy_timeout(db, BUSY_TIMEOUT_MS);
        if (read_version(db, version, err))
            return db;
    } else {
        database_error(db, err);
    }
    sqlite3_close(db);
    return NULL;
}

static bool migrate(sqlite3 *db, int version, struct error *err)
{
    for (; schema_migrations[version]; version++) {
        AUTO_FREE char *script = string_format(
            "BEGIN IMMEDIATE;\n%s\nPRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT;",
            schema_migrations[version], APPLICATION_ID, version + 1);
        if (!execute(db, script, err))
            return error_wrap(err, "migrating to schema %d", version + 1);
    }
    return true;
}

sqlite3 *database_open_writer(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/farstack.db", data_dir);
    int version = 0;
    sqlite3 *db = open_file(path, "mode=rwc", &version, err);
    if (!db || !execute(db, writer_pragmas, err) || !migrate(db, version, err)) {
        sqlite3_close(db);
        error_wrap(err, "opening %s", path);
        return NULL;
    }
    /* A reader that may not create the -wal and -shm files needs to find them there. */
    int persist = 1;
    sqlite3_file_control(db, "main", SQLITE_FCNTL_PERSIST_WAL, &persist);
    return db;
}

static bool log_is_absent(const char *path)
{
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    return access(log_path, F_OK) != 0 && errno == ENOENT;
}

sqlite3 *database_open_reader(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/farstack.db", data_dir);
    if (access(path, R_OK) != 0) {
        if (errno == ENOTDIR)
            error_set(err, ERROR_INPUT, "%s is no directory; give the one that holds farstack.db",
                      data_dir);
        else if (errno == ENOENT)
            error_set(err, ERROR_INPUT,
                      "there is no database at %s; give a collector's directory with --data, or "
                      "make one with `farstack record`",
                      path);
        else
            error_errno(err, "reading %s", path);
        return NULL;
    }

    int version = 0;
    sqlite3 *db = open_file(path, "mode=ro", &version, err);
    /* SQLite fails if it cannot create the log. Without a log no collector is running and the file
     * holds everything, so it can be read as it lies. */
    if (!db && err->kind == ERROR_SYSTEM && log_is_absent(path))
        db = open_file(path, "mode=ro&immutable=1", &version, err);
    if (db && version == current_version())
        return db;

    if (db)
        error_set(err, ERROR_INPUT, "%s; start farstack-collector on this directory once",
                  version == 0 ? "the database is not set up yet" : "written by an older release");
    sqlite3_close(db);
    error_wrap(err, "opening %s", path);
    return NULL;
}

bool database_truncate_log(sqlite3 *db)
{
    sqlite3_busy_timeout(db, 0);
    int status = sqlite3_wal_checkpoint_v2(db, "main", SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
    sqlite3_busy_timeout(db, BUSY_TIMEOUT_MS);
    return status == SQLITE_OK;
}

/* The shared lock lasts an instant, and a starting collector retries for longer than that. */
bool database_has_collector(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/lock", data_dir);
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == EACCES;
    return flock(fd, LOCK_SH | LOCK_NB) != 0;
}

bool database_pending(sqlite3 *db, struct pending_work *pending, struct error *err)
{
    int64_t counts[7];
    if (!read_integers(
            db,
            "SELECT (SELECT count(*) FROM _parked),"
            " (SELECT count(*) FROM _binaries WHERE state = 'pending'),"
            " (SELECT count(*) FROM _binaries"
            "  WHERE named_location < last_location AND origin IS NOT NULL),"
            " (SELECT count(*) FROM _binaries WHERE is_sought),"
            " is_on * max(attempt != 0 OR sent_block < (SELECT coalesce(max(id), 0) FROM _blocks),"
            "  coalesce((SELECT max(id) FROM _outbox) - (SELECT min(id) FROM _outbox) + 1, 0) +"
            "  (SELECT count(*) FROM _binaries WHERE named_location > sent_location)),"
            " is_on AND last_error IS NOT NULL, dropped FROM _forwarding",
            counts, COUNT_OF(counts), err))
        return error_wrap(err, "counting pending work");
    *pending = (struct pending_work){counts[0], counts[1], counts[2], counts[3],
                                     counts[4], counts[5], counts[6]};
    return true;
}
