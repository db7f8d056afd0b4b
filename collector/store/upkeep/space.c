#include "collector/store/upkeep/space.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

enum {
    LOG_SHARE = 8,      /* The write-ahead log gets 1/8 of the limit. */
    FREE_SHARE = 32,    /* Free pages are kept for reuse while they are under 1/32 of the file. */
    MEASURE_SHARE = 50, /* Walking the directories takes at most 1/50 of the writer's time. */
    SMALL_FILES_BYTES = 64 * KIB, /* An allowance for the files that are not measured. */
};

#define MAX_LOG_BYTES ((int64_t)(64 * MIB))

void space_init(struct space *space, struct db *db, const char *data_dir, uint64_t max_bytes)
{
    *space = (struct space){.db = db,
                            .data_dir = data_dir,
                            .max_bytes = (int64_t)max_bytes,
                            .log_bytes = MAX_LOG_BYTES};
    if (!max_bytes || space->max_bytes / LOG_SHARE >= MAX_LOG_BYTES)
        return;
    space->log_bytes = space->max_bytes / LOG_SHARE;
    sqlite3_wal_autocheckpoint(db->handle, (int)(space->log_bytes / 4 / DATABASE_PAGE_BYTES));
    AUTO_FREE char *sql = string_format("PRAGMA journal_size_limit = %" PRId64, space->log_bytes);
    sqlite3_exec(db->handle, sql, NULL, NULL, NULL);
}

static int64_t size_of(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

static bool add_size(void *total, const char *path)
{
    *(int64_t *)total += size_of(path);
    return true;
}

static void measure_files(struct space *space)
{
    static const char *const directories[] = {"debuginfo", "parked"};
    int64_t start_ms = clock_monotonic_ms();
    if (start_ms < space->measure_at_ms)
        return;
    space->file_bytes = SMALL_FILES_BYTES;
    for (size_t i = 0; i < COUNT_OF(directories); i++) {
        AUTO_FREE char *path = string_format("%s/%s", space->data_dir, directories[i]);
        file_walk(path, add_size, &space->file_bytes);
    }
    space->measure_at_ms = start_ms + (clock_monotonic_ms() - start_ms) * MEASURE_SHARE;
}

void space_measure_again(struct space *space)
{
    space->measure_at_ms = 0;
}

/* Returns by how many bytes the directory would exceed its limit with a database of that many
 * pages. The write-ahead log counts with its reserved size, not its real one: a long query can make
 * the log larger, but deleting samples would only add to it. */
static uint64_t excess_with(struct space *space, int64_t pages)
{
    if (!space->max_bytes)
        return 0;
    measure_files(space);
    int64_t bytes = pages * DATABASE_PAGE_BYTES + space->log_bytes + space->file_bytes;
    return (uint64_t)MAX(bytes - space->max_bytes, 0);
}

uint64_t space_excess(struct space *space)
{
    return excess_with(space, DB_RUN(space->db, "PRAGMA page_count") -
                                  DB_RUN(space->db, "PRAGMA freelist_count"));
}

bool space_vacuum(struct space *space)
{
    int64_t pages = DB_RUN(space->db, "PRAGMA page_count");
    int64_t free_pages = DB_RUN(space->db, "PRAGMA freelist_count");
    if (free_pages == 0 || (free_pages < pages / FREE_SHARE && !excess_with(space, pages)))
        return false;
    DB_RUN(space->db, "PRAGMA incremental_vacuum(1024)");
    bool has_shrunk = DB_RUN(space->db, "PRAGMA page_count") < pages;
    space->has_shrunk |= has_shrunk;
    return has_shrunk;
}

void space_trim_log(struct space *space)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_FILE "-wal", space->data_dir);
    if (space->has_shrunk || size_of(path) > space->log_bytes)
        space->has_shrunk = !database_truncate_log(space->db->handle);
}
