#include "collector/store/stored_branches.h"

#include "collector/store/sqlite/database.h"
#include "collector/store/tables/branch_table.h"

bool store_read_branches(const char *data_dir, const char *build_id, struct interval range,
                         branch_counts *found, struct error *err)
{
    SCOPED(db) db = {.handle = database_open_reader(data_dir, err), .is_for_reports = true};
    if (!db.handle)
        return false;
    DB_RUN(&db, "BEGIN");
    sqlite3_stmt *row =
        DB_QUERY(&db,
                 "SELECT source, target, next_source, CAST(total(count) AS INTEGER)"
                 " FROM _branch_hours h CROSS JOIN _branches ON hour_id = h.id"
                 " WHERE time > ? AND time < ? AND build_id = ? AND count > 0 GROUP BY 1, 2, 3",
                 DB_INT(range.start_ms / 1000 - BRANCH_HOUR_S), DB_INT(range.end_ms / 1000),
                 DB_TEXT(build_id));
    while (db_step(&db, row)) {
        struct taken_branch branch = {(uint32_t)db_int(row, 0), (uint32_t)db_int(row, 1),
                                      (uint32_t)db_int(row, 2)};
        ARRAY_PUSH(*found, (struct branch_count){branch, db_uint(row, 3)});
    }
    return db_end(&db, err);
}
