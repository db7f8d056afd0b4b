#include "collector/store/forwarding.h"

#include "collector/store/sqlite/block.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/tables/frame_table.h"

struct unsent_reader {
    struct db db;
    /* A query stays on its row between calls, which keeps the strings of that row valid. */
    sqlite3_stmt *list, *frames;
    const char *list_sql; /* The SQL of `list`, or NULL if no list is being read. */
    struct block block;
    id_list stack_locations;
    ARRAY(int64_t) renamed_locations;
};

bool store_update_forwarding(struct store *store, const struct forwarding_update *update,
                             struct error *err)
{
    struct store_job job = {.kind = STORE_JOB_FORWARDING, .forwarding = update};
    return store_run(store, &job) == STORE_DONE ||
           error_set(err, ERROR_SYSTEM, "the position of forwarding cannot be stored");
}

struct unsent_reader *unsent_reader_create(const char *data_dir, struct error *err)
{
    sqlite3 *handle = database_open_reader(data_dir, err);
    if (!handle)
        return NULL;
    struct unsent_reader *reader = NEW(struct unsent_reader);
    reader->db.handle = handle;
    return reader;
}

void unsent_reader_destroy(struct unsent_reader *reader)
{
    if (!reader)
        return;
    db_deinit(&reader->db);
    block_deinit(&reader->block);
    ARRAY_FREE(reader->stack_locations);
    ARRAY_FREE(reader->renamed_locations);
    free(reader);
}

/* Steps the query `sql`, starting it if need be. Returns it on its next row, or NULL at the end. */
static sqlite3_stmt *next_row(struct unsent_reader *reader, const char *sql)
{
    if (reader->list_sql != sql)
        reader->list = DB_QUERY(&reader->db, sql);
    reader->list_sql = db_step(&reader->db, reader->list) ? sql : NULL;
    return reader->list_sql ? reader->list : NULL;
}

/* Runs a query whose one parameter is an id. Returns the query on its first row, or NULL. */
static sqlite3_stmt *find_row(struct unsent_reader *reader, const char *sql, int64_t id)
{
    sqlite3_stmt *query = DB_QUERY(&reader->db, sql, DB_INT(id));
    return db_step(&reader->db, query) ? query : NULL;
}

struct forwarding_position unsent_begin(struct unsent_reader *reader)
{
    DB_RUN(&reader->db, "BEGIN");
    return (struct forwarding_position){
        .last_block = DB_RUN(&reader->db, "SELECT sent_block FROM _forwarding"),
        .attempt = (uint64_t)DB_RUN(&reader->db, "SELECT attempt FROM _forwarding")};
}

bool unsent_end(struct unsent_reader *reader, struct error *err)
{
    reader->list_sql = NULL;
    return db_end(&reader->db, err);
}

#define UNSENT_BLOCKS(tables)                                                              \
    "SELECT " BLOCK_COLUMNS ", time, duration, ages_from,"                                 \
    " (SELECT name FROM _hosts WHERE id = host_id), (SELECT name FROM _events WHERE id = " \
    "event_id)"                                                                            \
    " FROM " tables " WHERE k.id > (SELECT sent_block FROM _forwarding)"

bool unsent_next_block(struct unsent_reader *reader, struct unsent_block *block)
{
    sqlite3_stmt *row = next_row(
        reader, UNSENT_BLOCKS("_blocks k CROSS JOIN _buckets b ON b.id = "
                              "bucket_id") " UNION ALL " UNSENT_BLOCKS("_outbox k") " ORDER BY 1");
    if (!row)
        return false;
    if (db_int(row, BLOCK_IS_SENT_COLUMN)) {
        block_deinit(&reader->block);
        reader->block.id = db_int(row, 0);
    } else {
        block_read(&reader->db, row, &reader->block);
    }
    *block = (struct unsent_block){&reader->block,
                                   .time = db_int(row, BLOCK_COLUMN_COUNT),
                                   .duration_s = db_int(row, BLOCK_COLUMN_COUNT + 1),
                                   .ages_from = db_int(row, BLOCK_COLUMN_COUNT + 2),
                                   .host = db_text(row, BLOCK_COLUMN_COUNT + 3),
                                   .event = db_text(row, BLOCK_COLUMN_COUNT + 4)};
    return true;
}

bool unsent_next_span(struct unsent_reader *reader, int64_t after_block, int64_t last_block,
                      struct stored_span *span)
{
    static const char sql[] =
        "SELECT e.name, h.name, labels, is_of_process, start_ms, end_ms FROM _spans"
        " CROSS JOIN _events e ON e.id = event_id CROSS JOIN _hosts h ON h.id = host_id"
        " WHERE block_id > ? AND block_id <= ? AND labels != ''";
    if (reader->list_sql != sql) {
        reader->list = DB_QUERY(&reader->db, sql, DB_INT(after_block), DB_INT(last_block));
        reader->list_sql = sql;
    }
    sqlite3_stmt *row = next_row(reader, sql);
    if (row)
        *span = (struct stored_span){db_text(row, 0),
                                     db_text(row, 1),
                                     db_text(row, 2),
                                     db_int(row, 3),
                                     {db_int(row, 4), db_int(row, 5)}};
    return row != NULL;
}

bool unsent_next_record(struct unsent_reader *reader, enum record_kind kind,
                        struct stored_record *record)
{
    static const char *const queries[] = {
        [RECORD_HOST] = "SELECT id, name, arch, kernel, cpu_model, agent_version, distribution,"
                        " cpus, imported, last_seen, round(clock_skew * 1000), sampled, lost,"
                        " coalesce(running_seen, last_seen) FROM _hosts",
        [RECORD_BINARY] = "SELECT id, build_id, name, state, origin, last_error, path, other_paths,"
                          " (SELECT sum(size) FROM (SELECT DISTINCT sha256, size FROM _files"
                          "  WHERE binary_id = b.id)) FROM _described_binaries b",
        [RECORD_RUNTIME] = "SELECT r.id, h.name, r.name, version, path, problem, samples, unread,"
                           " r.last_seen, since FROM _runtimes r"
                           " CROSS JOIN _hosts h ON h.id = r.host_id",
    };
    static const int text_counts[] = {[RECORD_HOST] = 6, [RECORD_BINARY] = 7, [RECORD_RUNTIME] = 5};
    sqlite3_stmt *row = next_row(reader, queries[kind]);
    if (!row)
        return false;
    *record = (struct stored_record){.id = db_int(row, 0)};
    int column = 1;
    for (; column <= text_counts[kind]; column++)
        record->texts[record->text_count++] = db_text(row, column);
    for (; column < sqlite3_column_count(row); column++)
        record->integers[record->integer_count++] = db_uint(row, column);
    return true;
}

size_t unsent_list_renamed(struct unsent_reader *reader, size_t limit, const int64_t **location_ids,
                           struct forwarding_update *done)
{
    struct db *db = &reader->db;
    reader->renamed_locations.count = 0;
    /* The condition must match the partial index _binaries_to_forward, or SQLite cannot use it. */
    sqlite3_stmt *binaries = DB_QUERY(db, "SELECT id, generation, named_location, sent_location"
                                          " FROM _binaries WHERE named_location > sent_location");
    size_t left = limit;
    while (left > 0 && db_step(db, binaries)) {
        struct forwarded_names names = {.binary_row = db_int(binaries, 0),
                                        .generation = db_int(binaries, 1),
                                        .last_location = db_int(binaries, 2)};
        sqlite3_stmt *locations = frame_table_query_binary(
            db, names.binary_row, db_int(binaries, 3), names.last_location, left);
        while (db_step(db, locations)) {
            int64_t id = db_int(locations, 0);
            ARRAY_PUSH(reader->renamed_locations, id);
            if (--left == 0)
                names.last_location = id;
        }
        ARRAY_PUSH(done->names, names);
    }
    *location_ids = reader->renamed_locations.items;
    return reader->renamed_locations.count;
}

struct stored_series unsent_find_series(struct unsent_reader *reader, int64_t id)
{
    /* If there is no such series, `row` is NULL, and its columns read as empty and 0. */
    sqlite3_stmt *row =
        find_row(reader,
                 "SELECT e.name, h.name, labels, cgroup, service, container, exe, comm, thread,"
                 " state, pid FROM _series s LEFT JOIN _workloads w ON w.id = s.workload_id"
                 " LEFT JOIN _hosts h ON h.id = w.host_id LEFT JOIN _events e ON e.id = s.event_id"
                 " WHERE s.id = ?",
                 id);
    return (struct stored_series){.event = db_text(row, 0),
                                  .host = db_text(row, 1),
                                  .process.labels = db_text(row, 2),
                                  .process.cgroup = db_text(row, 3),
                                  .process.service = db_text(row, 4),
                                  .process.container = db_text(row, 5),
                                  .process.exe = db_text(row, 6),
                                  .process.comm = db_text(row, 7),
                                  .thread.name = db_text(row, 8),
                                  .thread.state = db_text(row, 9),
                                  .pid = db_int(row, 10)};
}

bool unsent_find_stack(struct unsent_reader *reader, int64_t id, struct stored_stack *stack)
{
    unsigned kind = 0;
    bool exists = stack_tree_read(&reader->db, id, &reader->stack_locations, &kind);
    *stack = (struct stored_stack){STACK_KIND_METHOD(kind), STACK_KIND_ENDING(kind),
                                   reader->stack_locations.items, reader->stack_locations.count};
    return exists;
}

bool unsent_find_location(struct unsent_reader *reader, int64_t id,
                          struct stored_location *location)
{
    sqlite3_stmt *row = find_row(
        reader,
        "SELECT kind, build_id, n.module, start + (place >> 1), place & 1, ?1 <= named_location,"
        " fingerprint FROM _frames f CROSS JOIN _functions n ON n.id = f.function_id"
        " CROSS JOIN _binaries b ON b.id = n.binary_id WHERE f.id = ?1 * 256",
        id);
    if (!row)
        return false;
    *location = (struct stored_location){.kind = sqlite3_column_int(row, 0),
                                         .binary_id = db_text(row, 1),
                                         .fingerprint = db_uint(row, 6),
                                         .module = db_text(row, 2),
                                         .offset = db_uint(row, 3),
                                         .is_return = sqlite3_column_int(row, 4),
                                         .was_looked_up = sqlite3_column_int(row, 5)};
    reader->frames =
        DB_QUERY(&reader->db,
                 "SELECT function, symbol, file, line, language_code, start_line FROM _named_frames"
                 " WHERE id >= ? AND id < ? ORDER BY id",
                 DB_INT(id * FRAMES_PER_LOCATION), DB_INT((id + 1) * FRAMES_PER_LOCATION));
    return true;
}

bool unsent_next_frame(struct unsent_reader *reader, struct frame *frame)
{
    sqlite3_stmt *row = reader->frames;
    if (!db_step(&reader->db, row))
        return false;
    *frame = (struct frame){.function = db_text(row, 0),
                            .symbol = db_text(row, 1),
                            .file = db_text(row, 2),
                            .line = (uint32_t)db_int(row, 3),
                            .language = (enum language)db_int(row, 4),
                            .start_line = (uint32_t)db_int(row, 5)};
    return true;
}
