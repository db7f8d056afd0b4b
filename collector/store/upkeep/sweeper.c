#include "collector/store/upkeep/sweeper.h"

#include "collector/store/block.h"
#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"

#define STEP_ROWS (1 << 13)

void sweeper_reset(struct sweeper *sweeper)
{
    map_deinit(&sweeper->used);
    *sweeper = (struct sweeper){.db = sweeper->db, .writer = sweeper->writer};
}

static void mark(struct map *used, uint64_t id)
{
    *map_slot(used, MAP_KEY(id / 64, 0)) |= UINT64_C(1) << id % 64;
}

static bool is_marked(const struct map *used, uint64_t id)
{
    return map_get(used, MAP_KEY(id / 64, 0)) >> id % 64 & 1;
}

static void mark_locations(struct map *used, sqlite3_stmt *stack)
{
    const char *text = db_text(stack, 1);
    for (uint64_t id; stack_row_next(&text, &id);)
        mark(used, id);
}

static void mark_names(struct map *used, sqlite3_stmt *frame)
{
    mark(used, db_uint(frame, 1));
    mark(used, db_uint(frame, 2));
}

static void mark_series(struct map *used, sqlite3_stmt *block)
{
    struct cursor groups = db_blob(block, 1);
    for (struct block_group group; block_next_group(&groups, &group);)
        mark(used, group.series_id);
}

enum {
    LOCATIONS,
    FUNCTIONS,
    SOURCE_FILES,
    SERIES,
    WORKLOADS,
    TABLE_COUNT
};

#define NEXT_ROWS(columns, table) \
    "SELECT " columns " FROM " table " WHERE id > ? ORDER BY id LIMIT ?"

/* The tables in the order in which their unused rows are deleted: each after those that refer to
 * it. Used source files are marked together with functions, and workloads need no marks. */
static const struct swept_table {
    const char *next_ids, *next_referrers;
    void (*mark)(struct map *used, sqlite3_stmt *referrer);
} tables[TABLE_COUNT] = {
    [LOCATIONS] = {NEXT_ROWS("id", "_locations"), NEXT_ROWS("id, locations", "_stacks"),
                   mark_locations},
    [FUNCTIONS] = {NEXT_ROWS("id", "_functions"), NEXT_ROWS("id, function_id, file_id", "_frames"),
                   mark_names},
    [SOURCE_FILES] = {NEXT_ROWS("id", "_source_files")},
    [SERIES] = {NEXT_ROWS("id", "_series"), NEXT_ROWS("id, entries", "_blocks"), mark_series},
    [WORKLOADS] = {NEXT_ROWS("id", "_workloads")},
};

/* Reads a limited number of rows that refer to `table`, and marks the ids in them as used. Returns
 * whether it has reached the newest such row. */
static bool mark_step(struct sweeper *sweeper, const struct swept_table *table)
{
    if (sweeper->table == FUNCTIONS && !sweeper->pass)
        sweeper->pass = DB_RUN(sweeper->db, "UPDATE _store SET sweep = sweep + 1 RETURNING sweep");
    size_t count = 0;
    sqlite3_stmt *row =
        DB_QUERY(sweeper->db, table->next_referrers, DB_INT(sweeper->marked_id), DB_INT(STEP_ROWS));
    for (; db_step(sweeper->db, row); count++) {
        sweeper->marked_id = db_int(row, 0);
        table->mark(&sweeper->used, row);
    }
    return count < STEP_ROWS;
}

static void delete_unmarked(struct sweeper *sweeper, int64_t id)
{
    struct db *db = sweeper->db;
    struct db_value pass = DB_INT(sweeper->pass);
    if (sweeper->table == LOCATIONS)
        stack_table_delete_location(sweeper->writer->stacks, id);
    else if (sweeper->table == FUNCTIONS)
        DB_RUN(db, "DELETE FROM _functions WHERE id = ? AND sweep < ?", DB_INT(id), pass);
    else if (sweeper->table == SOURCE_FILES)
        DB_RUN(db, "DELETE FROM _source_files WHERE id = ? AND sweep < ?", DB_INT(id), pass);
    else if (sweeper->table == SERIES)
        DB_RUN(db, "DELETE FROM _series WHERE id = ?", DB_INT(id));
    else
        DB_RUN(db,
               "DELETE FROM _workloads WHERE id = ?1"
               " AND NOT EXISTS (SELECT 1 FROM _series WHERE workload_id = ?1)",
               DB_INT(id));
    if ((sweeper->table == SERIES || sweeper->table == WORKLOADS) && db_changed(db))
        dimensions_forget(&sweeper->writer->dimensions);
}

bool sweeper_step(struct sweeper *sweeper)
{
    const struct swept_table *table = &tables[sweeper->table];
    if (stack_pages_shrink(sweeper->db, &sweeper->next_page))
        return true;
    if (table->mark && !mark_step(sweeper, table))
        return true;

    AUTO_FREE ARRAY(int64_t) ids = {0};
    sqlite3_stmt *query =
        DB_QUERY(sweeper->db, table->next_ids, DB_INT(sweeper->swept_id), DB_INT(STEP_ROWS));
    while (db_step(sweeper->db, query))
        ARRAY_PUSH(ids, db_int(query, 0));
    ARRAY_EACH (id, ids) {
        if (!is_marked(&sweeper->used, (uint64_t)*id))
            delete_unmarked(sweeper, *id);
        sweeper->swept_id = *id;
    }
    if (ids.count == STEP_ROWS)
        return true;
    sweeper->marked_id = sweeper->swept_id = 0;
    if (++sweeper->table != SOURCE_FILES)
        map_clear(&sweeper->used);
    return sweeper->table < TABLE_COUNT;
}
