#include "collector/store/tables/location_table.h"

#include "collector/model/jit_name.h"
#include "collector/store/tables/binary_table.h"

#define LOCATION_CACHE_BYTES (24 * MIB) /* Holds one million entries. */
#define BINARY_CACHE_BYTES (3 * MIB)

enum {
    MAX_UNWRITTEN_LOCATIONS = 1 << 16,
    PREFETCH_DISTANCE = 8,
};

void location_table_init(struct location_table *table, struct function_table *functions)
{
    *table = (struct location_table){functions->db, functions, .index.db = functions->db};
    id_cache_init(&table->locations, LOCATION_CACHE_BYTES);
    id_cache_init(&table->binaries, BINARY_CACHE_BYTES);
}

void location_table_deinit(struct location_table *table)
{
    id_cache_deinit(&table->locations);
    id_cache_deinit(&table->binaries);
    id_index_reset(&table->index);
    ARRAY_FREE(table->binary_rows);
    ARRAY_FREE(table->ids);
    ARRAY_FREE(table->keys);
    ARRAY_FREE(table->missed);
}

void location_table_forget(struct location_table *table)
{
    id_cache_clear(&table->locations);
    id_cache_clear(&table->binaries);
    id_index_reset(&table->index);
}

bool location_table_flush(struct location_table *table)
{
    if (id_index_write(&table->index, MAX_UNWRITTEN_LOCATIONS))
        DB_RUN(table->db, "UPDATE _store SET indexed_location = last_location");
    bool has_added = table->has_added;
    table->has_added = false;
    return has_added;
}

static int64_t map_of(struct location_row row)
{
    return packed_map_of(MAP_LOCATIONS, row.binary_row * 2 + (int64_t)row.is_return);
}

/* Reads the current row of frame_table_query_locations. */
static struct location_row read_row(sqlite3_stmt *query)
{
    return (struct location_row){db_int(query, 1), db_uint(query, 2), db_uint(query, 3)};
}

static void load_index(struct location_table *table)
{
    if (table->index.is_loaded)
        return;
    int64_t indexed_id = 0, last_id = 0;
    DB_FETCH(table->db, DB_QUERY(table->db, "SELECT indexed_location, last_location FROM _store"),
             &indexed_id, &last_id);
    table->index.is_bypassed = indexed_id < 0;
    sqlite3_stmt *query = frame_table_query_locations(table->db, indexed_id + 1, last_id);
    while (!table->index.is_bypassed && db_step(table->db, query)) {
        struct location_row row = read_row(query);
        id_index_put(&table->index, map_of(row), row.address, db_int(query, 0));
    }
    table->index.is_loaded = true;
}

static int64_t intern_binary(struct location_table *table, const struct binary_ref *binary)
{
    /* The cache key includes the path, so that the binary's row gains each new path. */
    struct map_key key = binary_id_key(&binary->id);
    key.high += binary->kind;
    if (code_kind_has(binary->kind, CODE_HAS_ID))
        key.low ^= map_key_of_string(binary->name).low;
    int64_t row = id_cache_get(&table->binaries, key);
    if (!row) {
        row = binary_table_intern(table->db, binary->kind, &binary->id, binary->name);
        id_cache_put(&table->binaries, key, row);
    }
    return row;
}

static struct location_row row_of(const struct location_table *table,
                                  const struct sample_batch *batch, size_t index)
{
    const struct location *location = &batch->locations.items[index];
    const struct binary_ref *binary = &batch->binaries.items[location->binary];
    int64_t binary_row = table->binary_rows.items[location->binary];
    if (!code_kind_has(binary->kind, CODE_IS_NAMED))
        return (struct location_row){binary_row, location->offset, location->is_return};
    /* The lines of a runtime's function follow its hash, so they share its row in _functions and
     * lie together in the index. The shift leaves room to add a line. */
    if (code_kind_has(binary->kind, CODE_IS_RUNTIME))
        return (struct location_row){binary_row, (binary_ref_key(binary).low >> 2) +
                                                     (uint32_t)location->offset};
    /* For other code that arrived already named, `address` holds a hash of the name, file and line.
     * Release 1 stored JIT names raw, and under other hashes, so new samples do not join those. */
    struct map_key key = code_kind_has(binary->kind, CODE_IS_JIT) ? binary_ref_key(binary)
                                                                  : map_key_of_string(binary->name);
    return (struct location_row){binary_row, key.low >> 1, false};
}

static int compare_missed(const void *left, const void *right)
{
    const struct location_row *a = left, *b = right;
    if (a->binary_row != b->binary_row)
        return COMPARE(a->binary_row, b->binary_row);
    if (a->address != b->address)
        return COMPARE(a->address, b->address);
    return COMPARE(a->is_return, b->is_return);
}

/* Records that the locations from first_id through last_id are new, and are in one binary. */
static void add_run(struct location_table *table, int64_t binary_row, int64_t first_id,
                    int64_t last_id, int64_t next_stack_id)
{
    if (first_id > last_id)
        return;
    struct db *db = table->db;
    DB_RUN(db, "INSERT INTO _location_runs VALUES (?, ?, ?, ?)", DB_INT(binary_row),
           DB_INT(last_id), DB_INT(first_id), DB_INT(next_stack_id));
    DB_RUN(db, "UPDATE _binaries SET last_location = ? WHERE id = ?", DB_INT(last_id),
           DB_INT(binary_row));
    DB_RUN(db, "UPDATE _store SET last_location = ?", DB_INT(last_id));
    table->has_added = true;
}

/* Finds or stores the locations that missed the cache. They are sorted first, so that the new
 * locations of one binary get consecutive ids. */
static void store_missed(struct location_table *table, const struct sample_batch *batch,
                         int64_t next_stack_id)
{
    load_index(table);
    ARRAY_SORT(table->missed, compare_missed);
    struct frame_writer frames;
    frame_writer_start(&frames, table->functions);
    int64_t last_id = DB_RUN(table->db, "SELECT last_location FROM _store");
    int64_t run_binary = 0, run_start = last_id + 1;
    SCOPED_BUFFER jit_name = {0};
    ARRAY_EACH (missed, table->missed) {
        struct location_row row = missed->row;
        int64_t *id = &table->ids.items[missed->index];
        if (missed > table->missed.items && compare_missed(missed - 1, missed) == 0) {
            *id = table->ids.items[missed[-1].index];
            continue;
        }
        if (row.binary_row != run_binary) {
            add_run(table, run_binary, run_start, last_id, next_stack_id);
            run_binary = row.binary_row;
            run_start = last_id + 1;
        }
        *id = id_index_get(&table->index, map_of(row), row.address);
        if (!*id) {
            *id = ++last_id;
            id_index_put(&table->index, map_of(row), row.address, *id);
            const struct location *location = &batch->locations.items[missed->index];
            const struct binary_ref *binary = &batch->binaries.items[location->binary];
            struct frame frame = location_initial_frame(binary, *location);
            bool is_jit = code_kind_has(binary->kind, CODE_IS_JIT);
            if (is_jit)
                frame = jit_name_tidy(frame, &jit_name);
            frame_writer_add(&frames, *id, row, &frame, frame.function || is_jit);
        }
        id_cache_put(&table->locations, table->keys.items[missed->index], *id);
    }
    add_run(table, run_binary, run_start, last_id, next_stack_id);
    frame_writer_finish(&frames);
    table->missed.count = 0;
}

const int64_t *location_table_intern(struct location_table *table, const struct sample_batch *batch,
                                     int64_t next_stack_id)
{
    ARRAY_RESERVE(table->binary_rows, batch->binaries.count);
    for (size_t i = 0; i < batch->binaries.count; i++)
        table->binary_rows.items[i] = intern_binary(table, &batch->binaries.items[i]);

    size_t count = batch->locations.count;
    ARRAY_RESERVE(table->keys, count);
    ARRAY_RESERVE(table->ids, count);
    struct map_key *keys = table->keys.items;
    for (size_t i = 0; i < count; i++) {
        struct location_row row = row_of(table, batch, i);
        keys[i] = map_key_of_bytes(&row, sizeof(row));
    }
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_DISTANCE < count)
            id_cache_prefetch(&table->locations, keys[i + PREFETCH_DISTANCE]);
        table->ids.items[i] = id_cache_get(&table->locations, keys[i]);
        if (!table->ids.items[i])
            ARRAY_PUSH(table->missed, (struct missed_location){row_of(table, batch, i), i});
    }
    if (table->missed.count > 0)
        store_missed(table, batch, next_stack_id);
    return table->ids.items;
}

void location_table_restore(struct location_table *table, int64_t id, struct location_row row)
{
    struct db *db = table->db;
    load_index(table);
    if (!id_index_get(&table->index, map_of(row), row.address))
        id_index_put(&table->index, map_of(row), row.address, id);
    DB_RUN(db, "UPDATE _location_runs SET last_id = ?1 WHERE binary_id = ?2 AND last_id = ?1 - 1",
           DB_INT(id), DB_INT(row.binary_row));
    if (!db_changed(db))
        DB_RUN(db, "INSERT INTO _location_runs VALUES (?2, ?1, ?1, 0)", DB_INT(id),
               DB_INT(row.binary_row));
    DB_RUN(db, "UPDATE _store SET last_location = ?", DB_INT(id));
}

/* If a run ends with the location, which has been deleted, this shortens or deletes the run. */
static void shorten_run(struct db *db, int64_t binary_row, int64_t id)
{
    int64_t first_id =
        DB_RUN(db, "SELECT first_id FROM _location_runs WHERE binary_id = ? AND last_id = ?",
               DB_INT(binary_row), DB_INT(id));
    if (!first_id)
        return;
    int64_t last_id = DB_RUN(db, "SELECT max(id) >> 8 FROM _frames WHERE id < ? * 256", DB_INT(id));
    if (last_id >= first_id)
        DB_RUN(db, "UPDATE _location_runs SET last_id = ? WHERE binary_id = ? AND last_id = ?",
               DB_INT(last_id), DB_INT(binary_row), DB_INT(id));
    else
        DB_RUN(db, "DELETE FROM _location_runs WHERE binary_id = ? AND last_id = ?",
               DB_INT(binary_row), DB_INT(id));
    DB_RUN(db,
           "UPDATE _binaries SET last_location ="
           " coalesce((SELECT max(last_id) FROM _location_runs WHERE binary_id = ?1), 0)"
           " WHERE id = ?1 AND last_location = ?2",
           DB_INT(binary_row), DB_INT(id));
}

void location_table_delete(struct location_table *table, const uint64_t *ids, size_t count)
{
    struct db *db = table->db;
    for (size_t i = 0; i < count; i++) {
        load_index(table);
        int64_t id = (int64_t)ids[i];
        struct location_row row = {0};
        for (sqlite3_stmt *query = frame_table_query_locations(db, id, id); db_step(db, query);)
            row = read_row(query);
        id_cache_remove(&table->locations, map_key_of_bytes(&row, sizeof(row)), id);
        id_index_remove(&table->index, map_of(row), row.address, id);
        frame_table_delete(db, id);
        shorten_run(db, row.binary_row, id);
    }
    id_index_finish_removing(&table->index);
}

void location_table_delete_binary(struct location_table *table, int64_t binary_row)
{
    DB_RUN(table->db, "DELETE FROM _files WHERE binary_id = ?", DB_INT(binary_row));
    DB_RUN(table->db, "DELETE FROM _needs WHERE binary_id = ?", DB_INT(binary_row));
    DB_RUN(table->db, "DELETE FROM _binaries WHERE id = ?", DB_INT(binary_row));
    id_cache_clear(&table->binaries);
}
