#include "collector/store/upkeep/files.h"

#include "shared/base/clock.h"

enum {
    /* A parked batch may need binaries that no stored sample uses, so they are kept longer. */
    PARKED_MS = 10 * 60 * 1000,
    STEP_BINARIES = 64,
    SMALL_FILES_BYTES = 64 * KIB, /* An allowance for the lock, the log's index and the like. */
};

int64_t upkeep_files_bytes(const struct upkeep_files *files)
{
    const struct store_policy *policy = &files->settings->policy;
    return (int64_t)(store_debuginfo_share(policy) + store_parked_share(policy)) +
           SMALL_FILES_BYTES;
}

bool upkeep_files_drop(struct upkeep_files *files, enum binary_choice choice, int64_t idle_ms,
                       struct dropped_binaries *dropped)
{
    struct db *db = files->writer->db;
    int64_t now_ms = clock_monotonic_ms();
    if (DB_RUN(db, "SELECT EXISTS (SELECT 1 FROM _parked)")) {
        if (now_ms - files->started_ms < PARKED_MS)
            return false;
        idle_ms = MAX(idle_ms, PARKED_MS);
    }
    sqlite3_stmt *query = binary_table_query_unused(db, choice, files->now - idle_ms / 1000);
    int64_t rows[STEP_BINARIES];
    size_t count = 0;
    struct binary_id id;
    while (count < STEP_BINARIES && binary_table_next_unused(db, query, &rows[count], &id))
        count += files->settings->release(files->settings->context, &id, now_ms - idle_ms,
                                          &dropped->file_bytes);
    sqlite3_reset(query);
    for (size_t i = 0; i < count; i++)
        location_table_delete_binary(&files->writer->locations, rows[i]);
    dropped->count += count;
    return count > 0;
}
