/* The functions of directory.h that tell how healthy a data directory is. */
#include <fcntl.h>
#include <sys/statvfs.h>

#include "collector/store/directory.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"

enum {
    /* Checking a larger database would keep the write-ahead log from being emptied for too long. */
    MAX_CHECKED_BYTES = 256 * MIB,
};

struct damage_check {
    struct db db;
    int lock_fd;
};

static int open_lock_file(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_LOCK_FILE, data_dir);
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static bool is_disk_full(const char *data_dir)
{
    struct statvfs disk;
    return statvfs(data_dir, &disk) == 0 && disk.f_blocks > 0 && !(disk.f_flag & ST_RDONLY) &&
           disk.f_bavail == 0;
}

static bool has_recorded_damage(const char *data_dir)
{
    struct error err;
    SCOPED(db) db = {.handle = database_open_reader(data_dir, &err)};
    return db.handle && DB_RUN(&db, "SELECT has_met_damage OR is_summary_broken FROM _store");
}

void store_read_warnings(const char *data_dir, struct warning_list *list)
{
    *list = (struct warning_list){0};
    if (store_has_collector(data_dir)) {
        AUTO_CLOSE fd = open_lock_file(data_dir);
        lock_file_read_warnings(fd, list);
        return;
    }
    if (is_disk_full(data_dir))
        warning_list_set(list, WARNING_DISK_FULL, NULL);
    if (has_recorded_damage(data_dir))
        warning_list_set(list, WARNING_DAMAGE, NULL);
}

struct damage_check *damage_check_create(const char *data_dir, struct error *err)
{
    sqlite3 *handle = database_open_reader(data_dir, err);
    if (!handle)
        return NULL;
    struct damage_check *check = NEW(struct damage_check);
    *check = (struct damage_check){{.handle = handle}, open_lock_file(data_dir)};
    return check;
}

void damage_check_destroy(struct damage_check *check)
{
    if (!check)
        return;
    db_deinit(&check->db);
    file_close(&check->lock_fd);
    free(check);
}

bool damage_check_finds(struct damage_check *check)
{
    struct db *db = &check->db;
    if (database_file_bytes(sqlite3_db_filename(db->handle, "main")) > MAX_CHECKED_BYTES ||
        lock_file_has_signal(check->lock_fd, SIGNAL_WAIT))
        return false;
    lock_file_signal(check->lock_fd, SIGNAL_READING, true);
    DB_RUN(db, "BEGIN");
    sqlite3_stmt *result = DB_QUERY(db, "PRAGMA quick_check(1)");
    /* A page that could not be fetched may also mean a lack of memory, which is no damage. */
    bool is_damaged = db_step(db, result) && strcmp(db_text(result, 0), "ok") != 0 &&
                      !strstr(db_text(result, 0), "unable to get the page");
    struct error err;
    if (!db_end(db, &err))
        is_damaged |= database_is_damage(&err);
    lock_file_signal(check->lock_fd, SIGNAL_READING, false);
    sqlite3_db_release_memory(db->handle); /* The next check must read the file, not the cache. */
    return is_damaged;
}

bool store_finds_damage(const char *data_dir)
{
    struct error err;
    struct damage_check *check = damage_check_create(data_dir, &err);
    bool is_damaged = check ? damage_check_finds(check) : database_is_damage(&err);
    damage_check_destroy(check);
    return is_damaged;
}
