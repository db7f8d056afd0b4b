#include "collector/store/tables/stack_table.h"

#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"
#include "collector/store/tables/binary_table.h"
#include "collector/store/tables/frame_table.h"
#include "shared/base/buffer.h"
#include "shared/base/id_cache.h"

#define STACK_CACHE_BYTES (48 * MIB)    /* Holds two million entries. */
#define LOCATION_CACHE_BYTES (24 * MIB) /* Holds one million entries. */
#define BINARY_CACHE_BYTES (3 * MIB)

enum {
    WARM_STACKS = 1 << 18,
    PREFETCH_DISTANCE = 8,
    MAX_ID_DIGITS = 20,
};

static const struct db_bulk_sql insert_stacks = {"INSERT OR FAIL INTO _stacks", "", 4};
static const struct db_bulk_sql insert_locations = {"INSERT OR FAIL INTO _locations", "", 4};

/* A row of _locations. The struct has no padding, so it can be hashed whole. */
struct location_row {
    int64_t binary_row, address, is_return;
};

/* A location of the current batch that was not found in the cache. */
struct missed_location {
    struct location_row row;
    size_t index;
};

struct stack_table {
    struct db *db;
    struct id_cache stacks, locations, binaries;
    int64_t last_stack_id;
    /* The values of last_stack_id at the latest flush and at the flush before it. If the latest
     * transaction is rolled back, the second is the newest stack on disk. */
    int64_t flushed_stack_id, committed_stack_id;
    /* Maps each binary that gained locations in this transaction to the id of its newest
     * location. */
    struct map last_locations;

    /* Scratch arrays. All but `missed` are indexed like the current batch's arrays of that kind. */
    ARRAY(int64_t) binary_rows, location_ids, stack_ids;
    ARRAY(struct map_key) location_keys, stack_keys;
    ARRAY(struct missed_location) missed;

    /* A stack's method, ending and location ids, which are hashed into its key. */
    ARRAY(uint64_t) words;
    struct buffer json; /* The text that the rows in new_stacks point to. */
    struct db_bulk new_stacks;
};

/* Returns the cache key of the query's current row, whose columns are those of _stacks. */
static struct map_key key_of_row(struct stack_table *table, sqlite3_stmt *query)
{
    table->words.count = 0;
    ARRAY_PUSH(table->words, db_uint(query, 1) << 8 | db_uint(query, 2));
    const char *text = db_text(query, 3);
    for (uint64_t id; stack_row_next(&text, &id);)
        ARRAY_PUSH(table->words, id);
    return map_key_of_bytes(table->words.items, table->words.count * sizeof(uint64_t));
}

struct stack_table *stack_table_create(struct db *db)
{
    struct stack_table *table = NEW(struct stack_table);
    table->db = db;
    table->new_stacks.sql = &insert_stacks;
    id_cache_init(&table->stacks, STACK_CACHE_BYTES);
    id_cache_init(&table->locations, LOCATION_CACHE_BYTES);
    id_cache_init(&table->binaries, BINARY_CACHE_BYTES);
    table->last_stack_id = DB_RUN(db, "SELECT seq FROM sqlite_sequence WHERE name = '_stacks'");
    table->flushed_stack_id = table->last_stack_id;

    sqlite3_stmt *query = DB_QUERY(db,
                                   "SELECT id, method, ending, locations FROM _stacks"
                                   " WHERE id > (SELECT max(id) FROM _stacks) - ?",
                                   DB_INT(WARM_STACKS));
    while (db_step(db, query)) {
        struct map_key key = key_of_row(table, query);
        if (!id_cache_get(&table->stacks, key))
            id_cache_put(&table->stacks, key, db_int(query, 0));
    }
    return table;
}

void stack_table_destroy(struct stack_table *table)
{
    if (!table)
        return;
    id_cache_deinit(&table->stacks);
    id_cache_deinit(&table->locations);
    id_cache_deinit(&table->binaries);
    map_deinit(&table->last_locations);
    ARRAY_FREE(table->binary_rows);
    ARRAY_FREE(table->location_ids);
    ARRAY_FREE(table->stack_ids);
    ARRAY_FREE(table->location_keys);
    ARRAY_FREE(table->stack_keys);
    ARRAY_FREE(table->missed);
    ARRAY_FREE(table->words);
    buffer_deinit(&table->json);
    free(table);
}

static int64_t intern_binary(struct stack_table *table, const struct binary_ref *binary)
{
    /* The cache key says whether the path is known. A binary that was first seen without a path
     * therefore misses the cache when its path arrives, and its row gains the path. */
    struct map_key key = binary_id_key(&binary->id);
    key.high += binary->kind * 2 + (binary->name[0] != '\0');
    int64_t row = id_cache_get(&table->binaries, key);
    if (!row) {
        row = binary_table_intern(table->db, binary->kind, &binary->id, binary->name);
        id_cache_put(&table->binaries, key, row);
    }
    return row;
}

static struct location_row location_row_of(const struct stack_table *table,
                                           const struct sample_batch *batch, size_t index)
{
    const struct location *location = &batch->locations.items[index];
    const struct binary_ref *binary = &batch->binaries.items[location->binary];
    int64_t binary_row = table->binary_rows.items[location->binary];
    if (!code_kind_has(binary->kind, CODE_IS_NAMED))
        return (struct location_row){binary_row, (int64_t)location->offset, location->is_return};
    /* For code that arrived already named, `address` holds a hash of the name, file and line. */
    if (!binary->file && !binary->line)
        return (struct location_row){binary_row, frame_table_hash(binary->name), false};
    return (struct location_row){binary_row, (int64_t)(binary_ref_key(binary).low >> 1), false};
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

struct location_writer {
    int64_t last_id;
    struct db_bulk rows;
    struct frame_writer frames;
};

static int64_t store_location(struct stack_table *table, struct location_writer *writer,
                              const struct sample_batch *batch,
                              const struct missed_location *missed)
{
    struct db *db = table->db;
    struct location_row row = missed->row;
    int64_t id = DB_RUN(
        db, "SELECT id FROM _locations WHERE binary_id = ? AND address = ? AND is_return = ?",
        DB_INT(row.binary_row), DB_INT(row.address), DB_INT(row.is_return));
    if (id || db->failed)
        return id;

    id = ++writer->last_id;
    db_bulk_add(db, &writer->rows,
                (struct db_value[]){DB_INT(id), DB_INT(row.binary_row), DB_INT(row.address),
                                    DB_INT(row.is_return)});
    const struct location *location = &batch->locations.items[missed->index];
    const struct binary_ref *binary = &batch->binaries.items[location->binary];
    struct frame frame = location_initial_frame(binary, *location);
    frame_writer_add(&writer->frames, id, row.binary_row, &frame, 1);
    map_put(&table->last_locations, MAP_KEY(row.binary_row, 0), (uint64_t)id);
    return id;
}

/* Finds or stores the locations that missed the cache. They are sorted like the table's index, so
 * that SQLite visits each page once and the new locations of one binary get consecutive ids. */
static void store_missed_locations(struct stack_table *table, const struct sample_batch *batch)
{
    struct location_writer writer = {
        .last_id = DB_RUN(table->db, "SELECT seq FROM sqlite_sequence WHERE name = '_locations'"),
        .rows.sql = &insert_locations};
    frame_writer_start(&writer.frames, table->db);
    ARRAY_SORT(table->missed, compare_missed);
    int64_t id = 0;
    ARRAY_EACH (missed, table->missed) {
        if (missed == table->missed.items || compare_missed(missed - 1, missed) != 0) {
            id = store_location(table, &writer, batch, missed);
            id_cache_put(&table->locations, table->location_keys.items[missed->index], id);
        }
        table->location_ids.items[missed->index] = id;
    }
    db_bulk_flush(table->db, &writer.rows);
    frame_writer_finish(&writer.frames);
    table->missed.count = 0;
}

static void intern_locations(struct stack_table *table, const struct sample_batch *batch)
{
    ARRAY_RESERVE(table->binary_rows, batch->binaries.count);
    for (size_t i = 0; i < batch->binaries.count; i++)
        table->binary_rows.items[i] = intern_binary(table, &batch->binaries.items[i]);

    size_t count = batch->locations.count;
    ARRAY_RESERVE(table->location_keys, count);
    ARRAY_RESERVE(table->location_ids, count);
    struct map_key *keys = table->location_keys.items;
    for (size_t i = 0; i < count; i++) {
        struct location_row row = location_row_of(table, batch, i);
        keys[i] = map_key_of_bytes(&row, sizeof(row));
    }
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_DISTANCE < count)
            id_cache_prefetch(&table->locations, keys[i + PREFETCH_DISTANCE]);
        table->location_ids.items[i] = id_cache_get(&table->locations, keys[i]);
        if (!table->location_ids.items[i])
            ARRAY_PUSH(table->missed,
                       (struct missed_location){location_row_of(table, batch, i), i});
    }
    if (table->missed.count > 0)
        store_missed_locations(table, batch);
}

/* Returns a stack's cache key, which must equal what key_of_row computes from its stored row. */
static struct map_key stack_key(struct stack_table *table, const struct sample_batch *batch,
                                const struct stack *stack)
{
    const uint32_t *frames = &batch->stack_locations.items[stack->first];
    ARRAY_RESERVE(table->words, stack->depth + 1);
    table->words.items[0] = (uint64_t)stack->method << 8 | stack->ending;
    for (size_t i = 0; i < stack->depth; i++)
        table->words.items[i + 1] = (uint64_t)table->location_ids.items[frames[i]];
    return map_key_of_bytes(table->words.items, (stack->depth + 1) * sizeof(uint64_t));
}

static int64_t store_stack(struct stack_table *table, const struct sample_batch *batch,
                           const struct stack *stack)
{
    /* The rows in new_stacks point into `json`, so they are flushed before it can be
     * reallocated. */
    struct buffer *json = &table->json;
    size_t most_bytes = ((size_t)stack->depth + 1) * (MAX_ID_DIGITS + 1);
    if (json->capacity - json->size < most_bytes)
        db_bulk_flush(table->db, &table->new_stacks);
    if (table->new_stacks.rows == 0) {
        json->size = 0;
        buffer_reserve(json, MAX(most_bytes, 64 * KIB));
    }

    size_t start = json->size;
    const uint32_t *frames = &batch->stack_locations.items[stack->first];
    for (size_t i = 0; i < stack->depth; i++) {
        buffer_append_byte(json, i == 0 ? '[' : ',');
        buffer_append_decimal(json, (uint64_t)table->location_ids.items[frames[i]]);
    }
    buffer_append_byte(json, ']');

    struct db_value text = {SQLITE_TEXT, (int)(json->size - start), .bytes = json->data + start};
    int64_t id = ++table->last_stack_id;
    db_bulk_add(
        table->db, &table->new_stacks,
        (struct db_value[]){DB_INT(id), DB_INT(stack->method), DB_INT(stack->ending), text});
    return id;
}

const int64_t *stack_table_intern(struct stack_table *table, const struct sample_batch *batch)
{
    intern_locations(table, batch);

    size_t count = batch->stacks.count;
    ARRAY_RESERVE(table->stack_keys, count);
    ARRAY_RESERVE(table->stack_ids, count);
    struct map_key *keys = table->stack_keys.items;
    for (size_t i = 0; i < count; i++)
        keys[i] = stack_key(table, batch, &batch->stacks.items[i]);
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_DISTANCE < count)
            id_cache_prefetch(&table->stacks, keys[i + PREFETCH_DISTANCE]);
        int64_t id = id_cache_get(&table->stacks, keys[i]);
        if (!id) {
            id = store_stack(table, batch, &batch->stacks.items[i]);
            id_cache_put(&table->stacks, keys[i], id);
        }
        table->stack_ids.items[i] = id;
    }
    return table->stack_ids.items;
}

bool stack_table_flush(struct stack_table *table)
{
    db_bulk_flush(table->db, &table->new_stacks);
    stack_pages_add(table->db, table->flushed_stack_id, table->last_stack_id);
    table->committed_stack_id = table->flushed_stack_id;
    table->flushed_stack_id = table->last_stack_id;
    bool added = table->last_locations.count > 0;
    MAP_EACH (entry, &table->last_locations)
        DB_RUN(table->db, "UPDATE _binaries SET last_location = ? WHERE id = ?",
               DB_INT(entry->value), DB_INT(entry->key.high));
    map_clear(&table->last_locations);
    return added;
}

void stack_table_forget(struct stack_table *table)
{
    /* Only the rolled-back stacks leave the cache. Clearing it would store all others a second
     * time. */
    if (table->last_stack_id > table->committed_stack_id)
        id_cache_forget_above(&table->stacks, table->committed_stack_id);
    table->last_stack_id = table->flushed_stack_id = table->committed_stack_id;
    id_cache_clear(&table->locations);
    id_cache_clear(&table->binaries);
}

void stack_table_delete_unused(struct stack_table *table, int64_t stack_id)
{
    bool is_unused = false;
    sqlite3_stmt *query = DB_QUERY(table->db,
                                   "SELECT id, method, ending, locations FROM _stacks WHERE id = ?1"
                                   " AND NOT EXISTS (SELECT 1 FROM _totals WHERE stack_id = ?1)",
                                   DB_INT(stack_id));
    while (db_step(table->db, query)) {
        is_unused = true;
        id_cache_remove(&table->stacks, key_of_row(table, query), stack_id);
    }
    if (is_unused)
        DB_RUN(table->db, "DELETE FROM _stacks WHERE id = ?", DB_INT(stack_id));
}

void stack_table_delete_location(struct stack_table *table, int64_t location_id)
{
    struct db *db = table->db;
    struct location_row row = {0};
    sqlite3_stmt *query =
        DB_QUERY(db, "DELETE FROM _locations WHERE id = ? RETURNING binary_id, address, is_return",
                 DB_INT(location_id));
    DB_FETCH(db, query, &row.binary_row, &row.address, &row.is_return);
    id_cache_remove(&table->locations, map_key_of_bytes(&row, sizeof(row)), location_id);
    frame_table_delete(db, location_id, location_id);
    DB_RUN(db,
           "UPDATE _binaries SET last_location ="
           " (SELECT coalesce(max(id), 0) FROM _locations WHERE binary_id = ?1)"
           " WHERE id = ?1 AND last_location = ?2",
           DB_INT(row.binary_row), DB_INT(location_id));
}

void stack_table_delete_binary(struct stack_table *table, int64_t binary_row)
{
    DB_RUN(table->db, "DELETE FROM _files WHERE binary_id = ?", DB_INT(binary_row));
    DB_RUN(table->db, "DELETE FROM _needs WHERE binary_id = ?", DB_INT(binary_row));
    DB_RUN(table->db, "DELETE FROM _binaries WHERE id = ?", DB_INT(binary_row));
    id_cache_clear(&table->binaries);
}
