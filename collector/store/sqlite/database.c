#include "collector/store/sqlite/database.h"

#include <errno.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "collector/profile/profile.h"
#include "collector/store/sqlite/lock_file.h"
#include "shared/base/buffer.h"

/* schema/embed.cmake generates these NULL-terminated arrays from the files in schema/. */
extern const char *const schema_tables[], *const schema_views[];

/* page_size and auto_vacuum take effect only in an empty file, so they must come before
 * journal_mode, which writes the file's header. */
#define FILE_PRAGMAS "PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL;"
static const char scratch_pragmas[] = FILE_PRAGMAS "PRAGMA journal_mode = OFF;"
                                                   "PRAGMA synchronous = OFF;"
                                                   "PRAGMA locking_mode = EXCLUSIVE;"
                                                   "PRAGMA secure_delete = OFF;"
                                                   "PRAGMA temp_store = MEMORY;"
                                                   "PRAGMA cache_size = -131072;";
static const char writer_pragmas[] = FILE_PRAGMAS "PRAGMA journal_mode = WAL;"
                                                  "PRAGMA synchronous = FULL;"
                                                  "PRAGMA secure_delete = OFF;"
                                                  "PRAGMA temp_store = MEMORY;"
                                                  "PRAGMA cache_size = -32768;"
                                                  "PRAGMA wal_autocheckpoint = 4096;"
                                                  "PRAGMA journal_size_limit = 67108864;";

bool database_error(sqlite3 *handle, struct error *err)
{
    const char *cause = sqlite3_errmsg(handle);
    int code = sqlite3_extended_errcode(handle), system_error = sqlite3_system_errno(handle);
    switch (code & 0xff) {
    case SQLITE_FULL:
        error_set(err, ERROR_SYSTEM, "%s; free some space on its file system", cause);
        err->errno_value = ENOSPC;
        return false;
    case SQLITE_IOERR:
        error_set(err, ERROR_SYSTEM, "%s; check the disk, its free space and quotas", cause);
        if (code == SQLITE_IOERR_SHMSIZE || system_error == ENOSPC || system_error == EDQUOT)
            err->errno_value = ENOSPC;
        return false;
    case SQLITE_CANTOPEN:
    case SQLITE_READONLY:
        return error_set(err, ERROR_SYSTEM,
                         "%s; check the permissions of the directory and its files", cause);
    case SQLITE_BUSY:
        return error_set(err, ERROR_BUSY, "%s; end the other program that writes to it", cause);
    case SQLITE_CORRUPT:
        error_set(err, ERROR_SYSTEM, "%s; " DATABASE_REPAIR_ADVICE, cause);
        err->errno_value = EUCLEAN;
        return false;
    case SQLITE_NOTADB:
        error_set(err, ERROR_INPUT,
                  "not a farstack database; use another --data directory, or if it was "
                  "one, " DATABASE_REPAIR_ADVICE);
        err->errno_value = EILSEQ;
        return false;
    case SQLITE_NOMEM:
        error_set(err, ERROR_SYSTEM, "%s", cause);
        err->errno_value = ENOMEM;
        return false;
    default:
        return error_set(err, ERROR_INPUT, "%s", cause);
    }
}

bool database_is_damage(const struct error *err)
{
    return err->errno_value == EUCLEAN || err->errno_value == EILSEQ;
}

/* Runs a script of several statements, which `struct db` cannot do. */
static bool execute(sqlite3 *handle, const char *sql, struct error *err)
{
    return sqlite3_exec(handle, sql, NULL, NULL, NULL) == SQLITE_OK || database_error(handle, err);
}

/* Reads the schema version, which is 0 for an empty file. Fails for another program's database, and
 * for one from a newer release. */
static bool read_version(struct db *db, int *version, struct error *err)
{
    int64_t application_id = 0, user_version = 0, has_tables = 0;
    sqlite3_stmt *query =
        DB_QUERY(db, "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
                     " FROM pragma_application_id, pragma_user_version");
    DB_FETCH(db, query, &application_id, &user_version, &has_tables);
    *version = (int)user_version;
    if (db->failed) {
        *err = db->error;
        return false;
    }
    bool is_empty = application_id == 0 && *version == 0 && !has_tables;
    if (!is_empty && (application_id != DATABASE_APPLICATION_ID || *version < 1))
        return error_set(err, ERROR_INPUT, "not a farstack database; use another --data directory");
    if (*version > DATABASE_VERSION)
        return error_set(err, ERROR_INPUT,
                         "written by a newer release of farstack (schema %d, and this one knows "
                         "%d); upgrade farstack or use another --data directory",
                         *version, DATABASE_VERSION);
    return true;
}

/* Opens the file with the given URI parameters, and checks its schema version. */
static sqlite3 *open_file(const char *path, const char *parameters, int *version, struct error *err)
{
    SCOPED_BUFFER uri = {0};
    buffer_append_string(&uri, path[0] == '/' ? "file://" : "file:");
    for (const char *c = path; *c; c++)
        buffer_printf(&uri, strchr("%?#", *c) ? "%%%02x" : "%c", *c);
    buffer_printf(&uri, "?%s", parameters);

    SCOPED(db) db = {0};
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_URI | SQLITE_OPEN_NOMUTEX;
    if (sqlite3_open_v2(buffer_string(&uri), &db.handle, flags, NULL) != SQLITE_OK) {
        database_error(db.handle, err);
        return NULL;
    }
    sqlite3_busy_timeout(db.handle, DATABASE_BUSY_TIMEOUT_MS);
    db_define_functions(db.handle);
    return read_version(&db, version, err) ? TAKE(db.handle) : NULL;
}

/* Replaces the placeholder with the branches of a CASE that turns each index into its name. An
 * index whose name is NULL gets no branch. */
static void expand_names(char **sql, const char *placeholder, const char *const *names,
                         size_t count)
{
    const char *at = strstr(*sql, placeholder);
    struct buffer out = {0};
    buffer_append(&out, *sql, (size_t)(at - *sql));
    for (size_t i = 0; i < count; i++)
        if (names[i])
            buffer_printf(&out, " WHEN %zu THEN '%s'", i, names[i]);
    buffer_append_string(&out, at + strlen(placeholder));
    free(*sql);
    *sql = buffer_take_string(&out);
}

/* Removes the comments and the indentation, which SQLite would store. No string in the schema has
 * two dashes or two spaces. */
static void remove_comments(char *sql)
{
    char *out = sql;
    for (const char *in = sql; *in; in++) {
        if (in[0] == '-' && in[1] == '-')
            in = strchr(in, '\n');
        if (*in != ' ' || (out > sql && out[-1] != ' ' && out[-1] != '\n'))
            *out++ = *in;
    }
    *out = '\0';
}

static bool create_schema(sqlite3 *handle, struct error *err)
{
    AUTO_FREE char *views = code_kind_expand_sql(schema_views[0]);
    expand_names(&views, "{method_names}", profile_method_names, COUNT_OF(profile_method_names));
    expand_names(&views, "{ending_names}", profile_ending_names, COUNT_OF(profile_ending_names));
    const char *languages[LANGUAGE_COUNT];
    for (enum language language = 0; language < LANGUAGE_COUNT; language++)
        languages[language] = language_name(language);
    expand_names(&views, "{language_names}", languages, LANGUAGE_COUNT);
    AUTO_FREE char *script = string_format(
        "BEGIN IMMEDIATE;\n%s\n%s\nPRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT;",
        schema_tables[0], views, DATABASE_APPLICATION_ID, DATABASE_VERSION);
    remove_comments(script);
    return execute(handle, script, err);
}

sqlite3 *database_create_scratch(const char *path, struct error *err)
{
    int version = 0;
    sqlite3 *handle = open_file(path, "mode=rwc", &version, err);
    if (handle && execute(handle, scratch_pragmas, err) && create_schema(handle, err))
        return handle;
    sqlite3_close(handle);
    return NULL;
}

int database_version(sqlite3 *handle)
{
    sqlite3_stmt *row = NULL;
    sqlite3_prepare_v2(handle, "PRAGMA user_version", -1, &row, NULL);
    int version = sqlite3_step(row) == SQLITE_ROW ? sqlite3_column_int(row, 0) : 0;
    sqlite3_finalize(row);
    return version;
}

sqlite3 *database_open_writer(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE, data_dir);
    int version = 0;
    sqlite3 *handle = open_file(path, "mode=rwc", &version, err);
    if (!handle || !execute(handle, writer_pragmas, err) ||
        (version == 0 && !create_schema(handle, err))) {
        sqlite3_close(handle);
        error_wrap(err, "opening %s", path);
        return NULL;
    }
    /* Keep the -wal and -shm files on closing, because a read-only reader cannot create them. */
    int persist = 1;
    sqlite3_file_control(handle, "main", SQLITE_FCNTL_PERSIST_WAL, &persist);
    return handle;
}

sqlite3 *database_open_any_version(const char *path, struct error *err)
{
    int version = 0;
    sqlite3 *handle = open_file(path, "mode=ro", &version, err);
    /* SQLite fails if there is no write-ahead log and it may not create one. But without a log no
     * collector is running and the main file is complete, so it can be opened as immutable. */
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    if (!handle && err->kind == ERROR_SYSTEM && access(log_path, F_OK) != 0 && errno == ENOENT)
        handle = open_file(path, "mode=ro&immutable=1", &version, err);
    return handle;
}

sqlite3 *database_open_any_release(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE, data_dir);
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

    sqlite3 *handle = database_open_any_version(path, err);
    if (!handle)
        error_wrap(err, "opening %s", path);
    return handle;
}

static const char *advise_on_older_schema(const char *data_dir)
{
    if (!lock_file_is_taken(data_dir))
        return "written by an older release; start farstack-collector on this directory once, and "
               "let it finish the migration";
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE DATABASE_MIGRATION_SUFFIX, data_dir);
    if (access(path, F_OK) == 0)
        return "written by an older release; let the running collector finish the migration";
    return "written by an older release, whose collector is still running; upgrade that collector "
           "and restart it";
}

sqlite3 *database_open_reader(const char *data_dir, struct error *err)
{
    sqlite3 *handle = database_open_any_release(data_dir, err);
    int version = handle ? database_version(handle) : 0;
    if (!handle || version == DATABASE_VERSION)
        return handle;
    sqlite3_close(handle);
    error_set(err, ERROR_INPUT, "opening %s/" DATABASE_FILE ": %s", data_dir,
              version ? advise_on_older_schema(data_dir)
                      : "the database is not set up yet; start farstack-collector on this "
                        "directory once");
    return NULL;
}

bool database_check_room(const char *path, int64_t bytes, struct error *err)
{
    struct statvfs disk;
    if (statvfs(path, &disk) != 0 || disk.f_blocks == 0)
        return true;
    double needed_mib = (double)bytes * 1.1 / MIB + 1;
    double free_mib = (double)disk.f_bavail * (double)disk.f_frsize / MIB;
    return free_mib >= needed_mib ||
           error_set(err, ERROR_SYSTEM,
                     "the new database needs %.1f MiB of free space, and its file system has %.1f "
                     "MiB; free some space, or move the directory to a larger disk",
                     needed_mib, free_mib);
}

int64_t database_file_bytes(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

bool database_truncate_log(sqlite3 *handle, int *copied_frames)
{
    sqlite3_busy_timeout(handle, 0);
    int status =
        sqlite3_wal_checkpoint_v2(handle, "main", SQLITE_CHECKPOINT_TRUNCATE, NULL, copied_frames);
    sqlite3_busy_timeout(handle, DATABASE_BUSY_TIMEOUT_MS);
    return status == SQLITE_OK;
}

void database_count_unsent(struct db *db, struct pending_work *pending)
{
    /* Ids are subtracted, because counting a long backlog would be slow. An unfinished insert only
     * raises a count of 0 to 1. */
    sqlite3_stmt *query =
        DB_QUERY(db, "SELECT iif(is_on, max(attempt != 0,"
                     "  coalesce((SELECT max(id) FROM _blocks), 0) - sent_block,"
                     "  coalesce((SELECT max(id) FROM _outbox), 0) - sent_block) +"
                     "  (SELECT count(*) FROM _binaries WHERE named_location > sent_location), 0),"
                     " is_on AND last_error IS NOT NULL, dropped FROM _forwarding");
    DB_FETCH(db, query, &pending->unsent_parts, &pending->failing_sends,
             &pending->dropped_unsent_samples);
}

void database_count_pending(struct db *db, struct pending_work *pending)
{
    sqlite3_stmt *query =
        DB_QUERY(db, "SELECT (SELECT count(*) FROM _parked),"
                     " (SELECT count(*) FROM _binaries INDEXED BY _binaries_awaited"
                     "  WHERE state = 'pending'),"
                     " (SELECT count(*) FROM _binaries"
                     "  WHERE named_location < last_location AND origin IS NOT NULL),"
                     " (SELECT count(*) FROM _binaries INDEXED BY _binaries_awaited"
                     "  WHERE is_sought)");
    DB_FETCH(db, query, &pending->parked_batches, &pending->pending_binaries,
             &pending->unnamed_binaries, &pending->binaries_to_look_up);
    query = DB_QUERY(db, "SELECT seq, summarized_change FROM _store, sqlite_sequence"
                         " WHERE name = '_changes'");
    DB_FETCH(db, query, &pending->last_change, &pending->summarized_change);
    database_count_unsent(db, pending);
}
