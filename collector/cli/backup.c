/* farstack backup. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/cli/commands.h"
#include "collector/cli/common.h"
#include "collector/store/database.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

static bool is_same_file(const char *left, const char *right)
{
    struct stat a, b;
    return stat(left, &a) == 0 && stat(right, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static bool check_target(const char *path, const char *data_dir, struct error *err)
{
    static const char *const live_names[] = {"farstack.db", "farstack.db-wal", "farstack.db-shm",
                                             "lock"};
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
    /* SQLite would apply that log to the new file. */
    AUTO_FREE char *log_path = string_format("%s-wal", path);
    if (access(log_path, F_OK) == 0)
        return error_set(err, ERROR_INPUT,
                         "%s exists, so a database of that name may be in use; name another file",
                         log_path);
    return true;
}

/* One step copies one snapshot. Smaller steps would start again at each of the writer's commits. */
static bool copy_database(sqlite3 *from, const char *path, struct error *err)
{
    sqlite3 *to = NULL;
    sqlite3_backup *backup = NULL;
    bool ok = sqlite3_open_v2(path, &to, SQLITE_OPEN_READWRITE, NULL) == SQLITE_OK &&
              (backup = sqlite3_backup_init(to, "main", from, "main")) &&
              sqlite3_backup_step(backup, -1) == SQLITE_DONE;
    /* Without a log the copy is one file, and can be read where nothing can be written. */
    ok = sqlite3_backup_finish(backup) == SQLITE_OK && ok &&
         sqlite3_exec(to, "PRAGMA journal_mode = DELETE", NULL, NULL, NULL) == SQLITE_OK;
    if (!ok)
        database_error(to, err);
    sqlite3_close(to);
    return ok;
}

static bool write_backup(sqlite3 *db, const char *path, struct error *err)
{
    /* SQLite takes a name that starts with "file:" for a URI. */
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

static bool run_backup(const struct options *options, struct error *err)
{
    if (options->operand_count != 1 || !*options->operands[0])
        return error_set(err, ERROR_USAGE,
                         "name one file to write, as in: farstack backup --data DIR copy.db");
    const char *path = options->operands[0], *data_dir;
    if (!cli_data_dir(options, &data_dir, err))
        return false;
    sqlite3 *db = database_open_reader(data_dir, err);
    bool ok = db && check_target(path, data_dir, err) &&
              (write_backup(db, path, err) || error_wrap(err, "writing %s", path));
    sqlite3_close(db);
    if (ok)
        log_info("wrote %s; binaries and debug files are not in it, but in %s/debuginfo", path,
                 data_dir);
    return ok;
}

static const struct option_spec backup_options[] = {
    {"data", "DIR", "the data directory (default: " CLI_DEFAULT_DATA_DIR ")"},
    {0},
};

const struct subcommand backup_command = {
    .name = "backup",
    .brief = "copy the database, also while a collector runs",
    .syntax.program = "farstack backup",
    .syntax.usage = "[OPTIONS] FILE",
    .syntax.summary =
        "Writes a consistent copy of the database to FILE. To restore it, name it farstack.db in\n"
        "an empty directory, with a copy of DIR/debuginfo beside it if you have one.",
    .syntax.groups = {backup_options},
    .takes_operands = true,
    .run = run_backup,
};
