#include "collector/store/stored_binaries.h"

#include "collector/store/sqlite/database.h"
#include "collector/store/tables/binary_table.h"

static bool read_binaries(const char *data_dir, const char *build_id, bool only_sampled,
                          binary_records *found, struct error *err)
{
    SCOPED(db) db = {.handle = database_open_reader(data_dir, err), .is_for_reports = true};
    if (!db.handle)
        return false;
    DB_RUN(&db, "BEGIN");
    sqlite3_stmt *row =
        DB_QUERY(&db, "SELECT id FROM _binaries WHERE build_id = ? AND last_location >= ? LIMIT 64",
                 DB_TEXT(build_id), DB_INT(only_sampled));
    while (db_step(&db, row)) {
        struct binary_record record;
        binary_table_load(&db, db_int(row, 0), &record);
        ARRAY_PUSH(*found, record);
    }
    return db_end(&db, err);
}

bool store_read_sampled_binaries(const char *data_dir, const char *build_id, binary_records *found,
                                 struct error *err)
{
    return read_binaries(data_dir, build_id, true, found, err);
}

bool store_find_companion(void *context, const struct binary_record *referrer,
                          const struct companion *companion, char sha256[65])
{
    (void)referrer;
    AUTO_FREE binary_records holders = {0};
    if (companion->rejects_stored_file || companion->id.size == 0 ||
        !read_binaries(context, BINARY_ID_HEX(&companion->id), false, &holders, &(struct error){0}))
        return false;
    sha256[0] = '\0';
    for (size_t i = 0; i < holders.count && !sha256[0]; i++)
        memcpy(sha256, holders.items[i].files[FILE_ROLE_NAMES].sha256, 65);
    return sha256[0] != '\0';
}
