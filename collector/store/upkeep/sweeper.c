#include "collector/store/upkeep/sweeper.h"

#include "collector/store/tables/id_set.h"

#define STEP_ROWS(sweeper) ((size_t)(1 << 13) >> (sweeper)->halvings)

void sweeper_reset(struct sweeper *sweeper)
{
    sweeper->writer->functions.used = NULL;
    map_deinit(&sweeper->used);
    map_deinit(&sweeper->used_events);
    *sweeper = (struct sweeper){.db = sweeper->db, .writer = sweeper->writer};
}

/* Runs a query for the rows after an id, whose parameters are that id and a limit. */
static sqlite3_stmt *query_after(struct sweeper *sweeper, const char *sql, int64_t id)
{
    return DB_QUERY(sweeper->db, sql, DB_INT(id), DB_INT(STEP_ROWS(sweeper)));
}

/* Appends the next unmarked ids that the query lists. Returns whether it has reached the end. */
static bool list_unmarked(struct sweeper *sweeper, const char *sql, id_list *ids)
{
    size_t count = 0;
    for (sqlite3_stmt *row = query_after(sweeper, sql, sweeper->swept_id);
         db_step(sweeper->db, row); count++) {
        sweeper->swept_id = db_int(row, 0);
        if (!id_set_has(&sweeper->used, db_uint(row, 0)))
            ARRAY_PUSH(*ids, db_uint(row, 0));
    }
    return count < STEP_ROWS(sweeper);
}

static void mark_text(struct map *used, const char *text)
{
    for (uint64_t id; id_text_next(&text, &id);)
        id_set_add(used, id);
}

/* Marks the locations of some stacks. Returns whether it has reached the newest stack. */
static bool mark_locations(struct sweeper *sweeper)
{
    struct db *db = sweeper->db;
    int64_t next_id =
        DB_RUN(db, "SELECT min(id) FROM _stacks WHERE id > ?", DB_INT(sweeper->marked_id));
    int64_t first_id = next_id - next_id % STACK_GENERATION;
    if (next_id && (first_id > sweeper->marked_id || sweeper->marked_id == 0)) {
        sweeper->marked_id =
            stack_table_clean_generation(sweeper->writer->stacks, first_id, &sweeper->used);
        return false;
    }
    /* These rows have been added to a generation since it was cleaned. */
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT id, leaf, callers FROM _stacks WHERE id > ? AND id < ? ORDER BY id",
                 DB_INT(sweeper->marked_id), DB_INT(first_id + STACK_GENERATION));
    while (db_step(db, row)) {
        sweeper->marked_id = db_int(row, 0);
        id_set_add(&sweeper->used, db_uint(row, 1));
        mark_text(&sweeper->used, db_text(row, 2));
    }
    return sweeper->marked_id >= DB_RUN(db, "SELECT max(id) FROM _stacks");
}

static bool sweep_locations(struct sweeper *sweeper)
{
    if (!mark_locations(sweeper))
        return false;
    DB_RUN(sweeper->db, "DELETE FROM _stack_pages WHERE NOT EXISTS"
                        " (SELECT 1 FROM _stacks WHERE id >= first_id AND id < end_id)");
    AUTO_FREE id_list ids = {0};
    bool is_done = list_unmarked(
        sweeper,
        "SELECT id >> 8 FROM _frames WHERE id > ? * 256 AND id & 255 = 0 ORDER BY id LIMIT ?",
        &ids);
    location_table_delete(&sweeper->writer->locations, ids.items, ids.count);
    return is_done;
}

/* Marks the functions of some frames. Returns whether all functions in use are marked. */
static bool mark_functions(struct sweeper *sweeper)
{
    struct db *db = sweeper->db;
    sweeper->writer->functions.used = &sweeper->used;
    size_t count = 0;
    sqlite3_stmt *row = query_after(
        sweeper, "SELECT id, function_id FROM _frames WHERE id > ? ORDER BY id LIMIT ? * 8",
        sweeper->marked_id);
    for (; db_step(db, row); count++) {
        sweeper->marked_id = db_int(row, 0);
        id_set_add(&sweeper->used, db_uint(row, 1));
    }
    if (count == STEP_ROWS(sweeper) * 8)
        return false;
    row = DB_QUERY(db, "SELECT names FROM _hot_stacks UNION ALL SELECT names FROM _old_names");
    while (db_step(db, row))
        mark_text(&sweeper->used, db_text(row, 0));
    sweeper->swept_id = INT64_MAX;
    return true;
}

static bool sweep_functions(struct sweeper *sweeper)
{
    struct db *db = sweeper->db;
    if (!sweeper->has_marked_functions &&
        !(sweeper->has_marked_functions = mark_functions(sweeper)))
        return false;
    /* A row's name id is lower than its own id, so going down marks it in time. */
    AUTO_FREE id_list ids = {0};
    size_t count = 0;
    sqlite3_stmt *row = query_after(
        sweeper, "SELECT id, same_as FROM _functions WHERE id < ? ORDER BY id DESC LIMIT ?",
        sweeper->swept_id);
    for (; db_step(db, row); count++) {
        sweeper->swept_id = db_int(row, 0);
        if (id_set_has(&sweeper->used, db_uint(row, 0)))
            id_set_add(&sweeper->used, db_uint(row, 1));
        else if (!DB_RUN(db,
                         "SELECT 1 FROM _events e CROSS JOIN _hot_functions"
                         " ON event_id = e.id AND name_id = ?",
                         DB_INT(sweeper->swept_id)))
            ARRAY_PUSH(ids, db_uint(row, 0));
    }
    function_table_delete(&sweeper->writer->functions, ids.items, ids.count);
    sweeper->has_deleted_functions |= ids.count > 0;
    if (count == STEP_ROWS(sweeper))
        return false;
    sweeper->writer->functions.used = NULL;
    if (sweeper->has_deleted_functions)
        DB_RUN(db, "DELETE FROM _source_files"
                   " WHERE id NOT IN (SELECT file_id FROM _functions WHERE file_id NOT NULL)");
    return true;
}

/* Marks the series and events of some blocks. Returns whether it has reached the newest block. */
static bool mark_series(struct sweeper *sweeper)
{
    size_t count = 0;
    sqlite3_stmt *row = query_after(sweeper,
                                    "SELECT id, event_id, series FROM _blocks WHERE id > ?1"
                                    " UNION ALL SELECT id, event_id, series FROM _outbox"
                                    " WHERE id > ?1 ORDER BY id LIMIT ?2",
                                    sweeper->marked_id);
    for (; db_step(sweeper->db, row); count++) {
        sweeper->marked_id = db_int(row, 0);
        id_set_add(&sweeper->used_events, db_uint(row, 1));
        struct cursor series = db_blob(row, 2);
        for (uint64_t id = 0; block_next_series(&series, &id);)
            id_set_add(&sweeper->used, id);
    }
    return count < STEP_ROWS(sweeper);
}

/* Runs a DELETE for each id. If any row is deleted, this clears the cache of ids. */
static void delete_dimensions(struct sweeper *sweeper, const char *sql, const id_list *ids)
{
    bool has_deleted = false;
    ARRAY_EACH (id, *ids) {
        DB_RUN(sweeper->db, sql, DB_INT(*id));
        has_deleted |= db_changed(sweeper->db);
    }
    if (has_deleted)
        dimensions_forget(&sweeper->writer->dimensions);
}

static bool is_in_log(struct db *db, int64_t event_id)
{
    AUTO_FREE packed_entries changes = {0};
    change_log_read(db, event_id, INT64_MAX, &changes);
    return changes.count > 0;
}

static bool sweep_series(struct sweeper *sweeper)
{
    if (!mark_series(sweeper))
        return false;
    AUTO_FREE id_list ids = {0};
    bool is_done =
        list_unmarked(sweeper, "SELECT id FROM _series WHERE id > ? ORDER BY id LIMIT ?", &ids);
    delete_dimensions(sweeper, "DELETE FROM _series WHERE id = ?", &ids);
    if (!is_done)
        return false;

    ids.count = 0;
    for (sqlite3_stmt *row = DB_QUERY(sweeper->db, "SELECT id FROM _events WHERE count = 0");
         db_step(sweeper->db, row);)
        if (!id_set_has(&sweeper->used_events, db_uint(row, 0)) &&
            !is_in_log(sweeper->db, db_int(row, 0)))
            ARRAY_PUSH(ids, db_uint(row, 0));
    delete_dimensions(sweeper,
                      "DELETE FROM _events WHERE id = ?1"
                      " AND NOT EXISTS (SELECT 1 FROM _series WHERE event_id = ?1)",
                      &ids);
    return true;
}

static bool sweep_workloads(struct sweeper *sweeper)
{
    AUTO_FREE id_list ids = {0};
    bool is_done =
        list_unmarked(sweeper, "SELECT id FROM _workloads WHERE id > ? ORDER BY id LIMIT ?", &ids);
    delete_dimensions(sweeper,
                      "DELETE FROM _workloads WHERE id = ?1"
                      " AND NOT EXISTS (SELECT 1 FROM _series WHERE workload_id = ?1)",
                      &ids);
    return is_done;
}

/* Each phase takes one step, and returns whether it is complete. A table comes after those that
 * refer to it. */
static bool (*const phases[])(struct sweeper *sweeper) = {
    sweep_locations,
    sweep_functions,
    sweep_series,
    sweep_workloads,
};

bool sweeper_step(struct sweeper *sweeper)
{
    if (!phases[sweeper->phase](sweeper))
        return true;
    sweeper->marked_id = sweeper->swept_id = 0;
    map_clear(&sweeper->used);
    return ++sweeper->phase < COUNT_OF(phases);
}
