/* The reserve is as large as the write-ahead log of one step of deleting. Another program may be
 * taking whatever room becomes free, so the reserve is not simply given up for such a step: its
 * room is moved to the end of the log, and moved back afterwards.
 *
 * The log can be emptied only if the database file can take the log's new pages. So after each
 * commit the file is extended to the size that it will need. A part of the reserve is held back for
 * that, and a step that would grow the database by more fails. */
#include "collector/store/upkeep/reserve.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    /* A step rewrites at most the whole of a small database. In a larger one it needs this much,
     * and more as its rows are spread over more pages. */
    BASE_STEP_BYTES = 4 * MIB,
    STEP_SHARE = 16,
    MAX_STEP_BYTES = 24 * MIB,
    SIZE_SHARE = 8,   /* The reserve gets at most 1/8 of --max-size. */
    GROWTH_SHARE = 4, /* 1/4 of the reserve is held back for the database to grow into. */
    UNIT_BYTES = 64 * KIB,
    FULL_MS = 5000,
    RECOVERED_BYTES = MIB, /* A full disk needs this much room before it counts as usable. */
};

/* A collector that stops gives up its reserve if the disk has this much room. */
#define AMPLE_BYTES (4 * GIB)

static int64_t step_bytes(int64_t database_bytes)
{
    return MIN(MIN(database_bytes, BASE_STEP_BYTES + database_bytes / STEP_SHARE), MAX_STEP_BYTES);
}

int64_t reserve_share_bytes(uint64_t max_bytes)
{
    return MIN(step_bytes((int64_t)max_bytes), (int64_t)(max_bytes / SIZE_SHARE));
}

static int64_t database_bytes(struct reserve *reserve)
{
    struct error ignored;
    DB_RUN(reserve->db, "BEGIN");
    int64_t pages = DB_RUN(reserve->db, "PRAGMA page_count");
    db_end(reserve->db, &ignored);
    return pages * DATABASE_PAGE_BYTES;
}

static int64_t wanted_bytes(const struct reserve *reserve, int64_t bytes)
{
    int64_t wanted = step_bytes(bytes + UNIT_BYTES);
    /* A database over a limit that has just been lowered needs the room that its size calls for. */
    if ((uint64_t)bytes <= reserve->max_bytes)
        wanted = MIN(wanted, reserve_share_bytes(reserve->max_bytes));
    return (wanted + UNIT_BYTES - 1) / UNIT_BYTES * UNIT_BYTES;
}

static char *path_in(const char *data_dir)
{
    return string_format("%s/reserve", data_dir);
}

/* Gives the file that size, or as much of it as there is room for. Returns false in that case. */
static bool resize(const char *data_dir, int64_t wanted)
{
    AUTO_FREE char *path = path_in(data_dir);
    int64_t held = database_file_bytes(path);
    if (held == wanted)
        return true;
    AUTO_CLOSE fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (fd < 0) /* A directory that is read-only or deleted is not a full disk. */
        return errno != ENOSPC && errno != EDQUOT;
    if (held > wanted)
        return ftruncate(fd, wanted) == 0;
    for (int64_t more = wanted - held; held < wanted && more >= DATABASE_PAGE_BYTES;) {
        if (posix_fallocate(fd, held, more) == 0)
            held += more;
        else
            more = more / 2 / DATABASE_PAGE_BYTES * DATABASE_PAGE_BYTES;
        more = MIN(more, wanted - held);
    }
    return held == wanted;
}

static uint64_t free_bytes(const char *data_dir)
{
    struct statvfs disk;
    bool is_known = statvfs(data_dir, &disk) == 0 && disk.f_blocks > 0;
    return is_known ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
}

void reserve_note_full(struct reserve *reserve)
{
    reserve->full_until_ms = clock_monotonic_ms() + FULL_MS;
    warnings_set(reserve->warnings, WARNING_DISK_FULL,
                 "the disk of %s is full, so agents have to keep their samples; free some space, "
                 "or restart with a lower --retention or --max-size",
                 reserve->data_dir);
}

bool reserve_is_disk_full(const struct reserve *reserve)
{
    return clock_monotonic_ms() < reserve->full_until_ms;
}

/* Extends the database file, at the reserve's expense if need be. SQLite does that itself, because
 * closing a second descriptor of the file would drop its locks. */
static void extend_database(struct reserve *reserve, sqlite3_int64 bytes)
{
    sqlite3 *handle = reserve->db->handle;
    int chunk_bytes = DATABASE_PAGE_BYTES; /* Without a chunk size SQLite ignores the hint. */
    sqlite3_file_control(handle, "main", SQLITE_FCNTL_CHUNK_SIZE, &chunk_bytes);
    if (sqlite3_file_control(handle, "main", SQLITE_FCNTL_SIZE_HINT, &bytes) == SQLITE_OK)
        return;
    AUTO_FREE char *path = path_in(reserve->data_dir);
    int64_t missing = bytes - database_file_bytes(sqlite3_db_filename(handle, "main"));
    resize(reserve->data_dir, MAX(database_file_bytes(path) - missing, 0));
    sqlite3_file_control(handle, "main", SQLITE_FCNTL_SIZE_HINT, &bytes);
}

static void limit_database(struct reserve *reserve, int64_t pages)
{
    AUTO_FREE char *sql = string_format("PRAGMA max_page_count = %lld", (long long)pages);
    sqlite3_exec(reserve->db->handle, sql, NULL, NULL, NULL);
}

void reserve_release(struct reserve *reserve)
{
    sqlite3 *handle = reserve->db->handle;
    sqlite3_wal_checkpoint(handle, "main"); /* The step then writes from the start of the log. */
    AUTO_FREE char *path = path_in(reserve->data_dir);
    AUTO_CLOSE log_fd = open(database_log_path(handle), O_WRONLY | O_CLOEXEC);
    int64_t held = database_file_bytes(path), log_end = lseek(log_fd, 0, SEEK_END);
    int64_t growth = held / GROWTH_SHARE / UNIT_BYTES * UNIT_BYTES;
    /* The last unit stays free, for the log's index to grow into. */
    for (; held > growth + UNIT_BYTES && truncate(path, held - UNIT_BYTES) == 0; held -= UNIT_BYTES)
        if (fallocate(log_fd, FALLOC_FL_KEEP_SIZE, log_end, UNIT_BYTES) == 0)
            log_end += UNIT_BYTES;
    resize(reserve->data_dir, growth);
    limit_database(reserve, (database_bytes(reserve) + growth) / DATABASE_PAGE_BYTES);
}

void reserve_retake(struct reserve *reserve)
{
    int64_t bytes = database_bytes(reserve);
    limit_database(reserve, UINT32_MAX - 1);
    extend_database(reserve, bytes);
    database_truncate_log(reserve->db->handle, NULL);
    resize(reserve->data_dir, wanted_bytes(reserve, bytes));
}

static bool take_room(struct reserve *reserve, int64_t bytes)
{
    return resize(reserve->data_dir, wanted_bytes(reserve, bytes)) &&
           free_bytes(reserve->data_dir) >= UNIT_BYTES;
}

void reserve_tend(struct reserve *reserve)
{
    int64_t bytes = database_bytes(reserve);
    if (bytes == 0) /* The database cannot be read, so the reserve stays as it is. */
        return;
    extend_database(reserve, bytes);
    bool has_room = take_room(reserve, bytes);
    /* Emptying the log is the one way to gain room without deleting anything. */
    if (!has_room && database_file_bytes(database_log_path(reserve->db->handle)) > 0 &&
        database_truncate_log(reserve->db->handle, NULL))
        has_room = take_room(reserve, bytes);
    if (!has_room)
        reserve_note_full(reserve);
    else if (!reserve_is_disk_full(reserve) && warnings_has(reserve->warnings, WARNING_DISK_FULL) &&
             free_bytes(reserve->data_dir) >= RECOVERED_BYTES &&
             warnings_clear(reserve->warnings, WARNING_DISK_FULL))
        log_info("the disk of %s has room again", reserve->data_dir);
}

bool reserve_delete(const char *data_dir)
{
    AUTO_FREE char *path = path_in(data_dir);
    return unlink(path) == 0;
}

void reserve_finish(struct reserve *reserve)
{
    if (free_bytes(reserve->data_dir) >= AMPLE_BYTES)
        reserve_delete(reserve->data_dir);
}
