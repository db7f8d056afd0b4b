#include "collector/store/upkeep/sweeper.h"

#include "collector/store/block.h"
#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"

enum {
    STEP_ROWS = 1 << 13
};

struct sweeper {
    struct db *db;
    struct dimensions *dimensions;
    struct stack_table *stacks;

    /* Sparse bit sets. Each maps id / 64 to a word with one bit for each of 64 ids. */
    struct map used_locations, used_names, used_series;
    int64_t marked_stack_id, marked_frame_id, marked_block_id;
    int64_t pass; /* The number of this pass, or 0 until the marking of names begins. */

    int64_t next_page;
    size_t table; /* The index in `tables` of the table that is being swept. */
    int64_t swept_id;
    ARRAY(int64_t) ids;
};

struct sweeper *sweeper_create(struct db *db, struct sample_writer *writer)
{
    struct sweeper *sweeper = NEW(struct sweeper);
    sweeper->db = db;
    sweeper->dimensions = sample_writer_dimensions(writer);
    sweeper->stacks = sample_writer_stacks(writer);
    return sweeper;
}

void sweeper_destroy(struct sweeper *sweeper)
{
    if (!sweeper)
        return;
    map_deinit(&sweeper->used_locations);
    map_deinit(&sweeper->used_names);
    map_deinit(&sweeper->used_series);
    ARRAY_FREE(sweeper->ids);
    free(sweeper);
}

static void mark(struct map *marks, uint64_t id)
{
    *map_slot(marks, MAP_KEY(id / 64, 0)) |= UINT64_C(1) << id % 64;
}

static bool is_marked(const struct map *marks, uint64_t id)
{
    return map_get(marks, MAP_KEY(id / 64, 0)) >> id % 64 & 1;
}

/* Each of the three mark functions reads a limited number of rows, and returns whether it has
 * reached the newest row. */
static bool mark_locations(struct sweeper *sweeper)
{
    size_t count = 0;
    sqlite3_stmt *query =
        DB_QUERY(sweeper->db, "SELECT id, locations FROM _stacks WHERE id > ? ORDER BY id LIMIT ?",
                 DB_INT(sweeper->marked_stack_id), DB_INT(STEP_ROWS));
    for (; db_step(sweeper->db, query); count++) {
        sweeper->marked_stack_id = sqlite3_column_int64(query, 0);
        const char *text = db_text(query, 1);
        for (uint64_t id; stack_row_next(&text, &id);)
            mark(&sweeper->used_locations, id);
    }
    return count < STEP_ROWS;
}

static bool mark_names(struct sweeper *sweeper)
{
    if (!sweeper->pass)
        sweeper->pass = DB_RUN(sweeper->db, "UPDATE _store SET sweep = sweep + 1 RETURNING sweep");
    size_t count = 0;
    sqlite3_stmt *query =
        DB_QUERY(sweeper->db,
                 "SELECT id, function_id, file_id FROM _frames WHERE id > ? ORDER BY id LIMIT ?",
                 DB_INT(sweeper->marked_frame_id), DB_INT(STEP_ROWS));
    for (; db_step(sweeper->db, query); count++) {
        sweeper->marked_frame_id = sqlite3_column_int64(query, 0);
        mark(&sweeper->used_names, (uint64_t)sqlite3_column_int64(query, 1));
        mark(&sweeper->used_names, (uint64_t)sqlite3_column_int64(query, 2));
    }
    return count < STEP_ROWS;
}

static bool mark_series(struct sweeper *sweeper)
{
    size_t count = 0;
    sqlite3_stmt *query =
        DB_QUERY(sweeper->db, "SELECT id, entries FROM _blocks WHERE id > ? ORDER BY id LIMIT ?",
                 DB_INT(sweeper->marked_block_id), DB_INT(STEP_ROWS));
    for (; db_step(sweeper->db, query); count++) {
        sweeper->marked_block_id = sqlite3_column_int64(query, 0);
        struct cursor block = db_blob(query, 1);
        for (struct block_group group; block_next_group(&block, &group);)
            mark(&sweeper->used_series, group.series_id);
    }
    return count < STEP_ROWS;
}

static void sweep_location(struct sweeper *sweeper, int64_t id)
{
    if (!is_marked(&sweeper->used_locations, (uint64_t)id))
        stack_table_delete_location(sweeper->stacks, id);
}

static void sweep_function(struct sweeper *sweeper, int64_t id)
{
    if (!is_marked(&sweeper->used_names, (uint64_t)id))
        DB_RUN(sweeper->db, "DELETE FROM _functions WHERE id = ? AND sweep < ?", DB_INT(id),
               DB_INT(sweeper->pass));
}

static void sweep_source_file(struct sweeper *sweeper, int64_t id)
{
    if (!is_marked(&sweeper->used_names, (uint64_t)id))
        DB_RUN(sweeper->db, "DELETE FROM _source_files WHERE id = ? AND sweep < ?", DB_INT(id),
               DB_INT(sweeper->pass));
}

static void sweep_series(struct sweeper *sweeper, int64_t id)
{
    if (is_marked(&sweeper->used_series, (uint64_t)id))
        return;
    DB_RUN(sweeper->db, "DELETE FROM _series WHERE id = ?", DB_INT(id));
    dimensions_forget(sweeper->dimensions);
}

static void sweep_workload(struct sweeper *sweeper, int64_t id)
{
    DB_RUN(sweeper->db,
           "DELETE FROM _workloads WHERE id = ?1"
           " AND NOT EXISTS (SELECT 1 FROM _series WHERE workload_id = ?1)",
           DB_INT(id));
    if (db_changed(sweeper->db))
        dimensions_forget(sweeper->dimensions);
}

#define NEXT_IDS(table) "SELECT id FROM " table " WHERE id > ? ORDER BY id LIMIT ?"

/* The tables in the order of sweeping. A table comes after the tables that refer to it. */
static const struct swept_table {
    const char *next_ids;
    /* Marks the ids in use. It is NULL if no further marks are needed. */
    bool (*mark)(struct sweeper *sweeper);
    void (*sweep)(struct sweeper *sweeper, int64_t id);
} tables[] = {
    {NEXT_IDS("_locations"), mark_locations, sweep_location},
    {NEXT_IDS("_functions"), mark_names, sweep_function},
    {NEXT_IDS("_source_files"), NULL, sweep_source_file},
    {NEXT_IDS("_series"), mark_series, sweep_series},
    {NEXT_IDS("_workloads"), NULL, sweep_workload},
};

bool sweeper_step(struct sweeper *sweeper)
{
    const struct swept_table *table = &tables[sweeper->table];
    if (stack_pages_shrink(sweeper->db, &sweeper->next_page))
        return true;
    if (table->mark && !table->mark(sweeper))
        return true;

    sweeper->ids.count = 0;
    sqlite3_stmt *query =
        DB_QUERY(sweeper->db, table->next_ids, DB_INT(sweeper->swept_id), DB_INT(STEP_ROWS));
    while (db_step(sweeper->db, query))
        ARRAY_PUSH(sweeper->ids, sqlite3_column_int64(query, 0));
    ARRAY_EACH (id, sweeper->ids) {
        table->sweep(sweeper, *id);
        sweeper->swept_id = *id;
    }
    if (sweeper->ids.count == STEP_ROWS)
        return true;
    sweeper->swept_id = 0;
    return ++sweeper->table < COUNT_OF(tables);
}
