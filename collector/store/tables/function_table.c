#include "collector/store/tables/function_table.h"

#include "collector/store/tables/id_set.h"

#define CACHE_BYTES (6 * MIB) /* Holds a quarter of a million entries. */

enum {
    MAX_UNWRITTEN_NAMES = 1 << 14,
};

void function_table_init(struct function_table *table, struct db *db)
{
    *table = (struct function_table){db, .names.db = db};
    id_cache_init(&table->rows, CACHE_BYTES);
}

void function_table_deinit(struct function_table *table)
{
    id_cache_deinit(&table->rows);
    id_index_reset(&table->names);
}

void function_table_forget(struct function_table *table)
{
    id_cache_clear(&table->rows);
    id_index_reset(&table->names);
    table->resets++;
}

void function_table_flush(struct function_table *table)
{
    if (id_index_write(&table->names, MAX_UNWRITTEN_NAMES))
        DB_RUN(table->db, "UPDATE _store SET indexed_function = (SELECT max(id) FROM _functions)");
}

static uint64_t name_key(const char *name, const char *module)
{
    return map_key_of_string(name).low ^ map_key_of_string(module).high;
}

static struct id_index *name_index(struct function_table *table)
{
    if (table->names.is_loaded)
        return &table->names;
    table->names.is_bypassed = DB_RUN(table->db, "SELECT indexed_function < 0 FROM _store");
    sqlite3_stmt *row = DB_QUERY(table->db, "SELECT name, module, id FROM _functions"
                                            " WHERE id > (SELECT indexed_function FROM _store)"
                                            " AND same_as IS NULL AND name NOT NULL");
    while (!table->names.is_bypassed && db_step(table->db, row))
        id_index_put(&table->names, MAP_NAMES, name_key(db_text(row, 0), db_text(row, 1)),
                     db_int(row, 2));
    table->names.is_loaded = true;
    return &table->names;
}

void function_table_keep(struct function_table *table, int64_t id)
{
    if (!table->used || id_set_has(table->used, (uint64_t)id))
        return;
    id_set_add(table->used, (uint64_t)id);
    id_set_add(
        table->used,
        (uint64_t)DB_RUN(table->db, "SELECT same_as FROM _functions WHERE id = ?", DB_INT(id)));
}

static int64_t insert_row(struct function_table *table, const struct function_row *row)
{
    struct db *db = table->db;
    int64_t file_id = row->file ? (int64_t)(map_key_of_string(row->file).low >> 1) : 0;
    if (row->file)
        DB_RUN(db, "INSERT OR IGNORE INTO _source_files VALUES (?, ?)", DB_INT(file_id),
               DB_TEXT(row->file));
    uint64_t key = row->name ? name_key(row->name, row->module) : 0;
    int64_t name_id = row->name ? id_index_get(name_index(table), MAP_NAMES, key) : 0;
    DB_RUN(db, "INSERT INTO _functions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
           DB_INT_OR_NULL(name_id), DB_TEXT(row->name), DB_TEXT(row->module),
           DB_INT(row->binary_row), DB_INT(row->start), DB_INT(row->is_inlined),
           DB_TEXT(row->symbol), DB_INT_OR_NULL(file_id), DB_INT_OR_NULL(row->language),
           DB_INT_OR_NULL(row->start_line));
    int64_t id = db_inserted_id(db);
    if (row->name && !name_id)
        id_index_put(&table->names, MAP_NAMES, key, id);
    return id;
}

int64_t function_table_intern(struct function_table *table, const struct function_row *row)
{
    int64_t traits = row->language * 4 + row->is_inlined * 2 + (row->symbol != NULL);
    const struct map_key parts[] = {
        MAP_KEY(row->binary_row * LANGUAGE_COUNT * 4 + traits, row->start),
        map_key_of_string(row->name ?: ""),
        map_key_of_string(row->symbol ?: ""),
        map_key_of_string(row->file ?: ""),
        MAP_KEY(0, row->start_line),
    };
    struct map_key key = map_key_of_bytes(parts, sizeof(parts));
    int64_t id = id_cache_get(&table->rows, key);
    if (!id) {
        id = insert_row(table, row);
        id_cache_put(&table->rows, key, id);
    }
    function_table_keep(table, id);
    return id;
}

int64_t function_table_name_id(struct function_table *table, const char *name, const char *module)
{
    return id_index_get(name_index(table), MAP_NAMES, name_key(name, module))
               ?: insert_row(table, &(struct function_row){.name = name, .module = module});
}

void function_table_delete(struct function_table *table, const uint64_t *ids, size_t count)
{
    if (count == 0)
        return;
    struct id_index *names = name_index(table);
    for (size_t i = 0; i < count; i++) {
        sqlite3_stmt *row = DB_QUERY(table->db,
                                     "DELETE FROM _functions WHERE id = ?"
                                     " RETURNING same_as IS NULL AND name NOT NULL, name, module",
                                     DB_INT(ids[i]));
        while (db_step(table->db, row))
            if (db_int(row, 0))
                id_index_remove(names, MAP_NAMES, name_key(db_text(row, 1), db_text(row, 2)),
                                (int64_t)ids[i]);
    }
    id_index_finish_removing(names);
    id_cache_clear(&table->rows);
    table->resets++;
}
