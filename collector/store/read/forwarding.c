#include "collector/store/forwarding.h"

#include "collector/store/block.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/stack_row.h"
#include "collector/store/tables/forwarding_table.h"

enum query_kind {
    QUERY_BLOCKS,
    QUERY_COVERAGE,
    QUERY_HOSTS,
    QUERY_BINARIES,
    QUERY_SERIES,
    QUERY_LOCATION,
    QUERY_FRAMES,
    QUERY_KIND_COUNT,
};

struct unsent_reader {
    struct db db;
    /* The queries that are under way. A query stays on its row between calls, which keeps the
     * strings of that row valid. */
    sqlite3_stmt *queries[QUERY_KIND_COUNT];
    ARRAY(struct unsent_sample) samples;
    ARRAY(int64_t) stack_locations, renamed_locations;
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
    ARRAY_FREE(reader->samples);
    ARRAY_FREE(reader->stack_locations);
    ARRAY_FREE(reader->renamed_locations);
    free(reader);
}

static void stop_query(struct unsent_reader *reader, enum query_kind kind)
{
    sqlite3_reset(TAKE(reader->queries[kind]));
}

/* Advances a query that is under way. Returns the query, or NULL if it has no more rows. */
static sqlite3_stmt *step_query(struct unsent_reader *reader, enum query_kind kind)
{
    if (reader->queries[kind] && !db_step(&reader->db, reader->queries[kind]))
        reader->queries[kind] = NULL;
    return reader->queries[kind];
}

/* Does what step_query does, but first starts the query from the SQL if it is not under way. */
static sqlite3_stmt *next_row(struct unsent_reader *reader, enum query_kind kind, const char *sql)
{
    if (!reader->queries[kind])
        reader->queries[kind] = DB_QUERY(&reader->db, sql);
    return step_query(reader, kind);
}

/* Restarts a query whose one parameter is an id. Returns the query on its first row, or NULL. */
static sqlite3_stmt *find_row(struct unsent_reader *reader, enum query_kind kind, const char *sql,
                              int64_t id)
{
    stop_query(reader, kind);
    reader->queries[kind] = DB_QUERY(&reader->db, sql, DB_INT(id));
    return step_query(reader, kind);
}

struct forwarding_position unsent_begin(struct unsent_reader *reader)
{
    DB_RUN(&reader->db, "BEGIN");
    return (struct forwarding_position){
        .last_block = DB_RUN(&reader->db, "SELECT sent_block FROM _forwarding"),
        .attempt = (uint64_t)DB_RUN(&reader->db, "SELECT attempt FROM _forwarding"),
    };
}

bool unsent_end(struct unsent_reader *reader, struct error *err)
{
    for (enum query_kind kind = 0; kind < QUERY_KIND_COUNT; kind++)
        stop_query(reader, kind);
    return db_end(&reader->db, err);
}

bool unsent_next_block(struct unsent_reader *reader, struct unsent_block *block)
{
    sqlite3_stmt *row =
        next_row(reader, QUERY_BLOCKS,
                 "SELECT k.id, time, duration, ages_from, iif(is_sent, x'', entries)"
                 " FROM _blocks k CROSS JOIN _buckets b ON b.id = k.bucket_id"
                 " WHERE k.id > (SELECT sent_block FROM _forwarding) ORDER BY k.id");
    if (!row)
        return false;
    struct cursor groups = db_blob(row, 4);
    reader->samples.count = 0;
    for (struct block_group group; block_next_group(&groups, &group);)
        while (block_next_entry(&group))
            ARRAY_PUSH(reader->samples, (struct unsent_sample){
                                            .series_id = (int64_t)group.series_id,
                                            .stack_id = (int64_t)group.stack_id,
                                            .count = group.count,
                                            .weight = group.weight,
                                        });
    *block = (struct unsent_block){
        .id = sqlite3_column_int64(row, 0),
        .time = sqlite3_column_int64(row, 1),
        .duration_s = sqlite3_column_int64(row, 2),
        .ages_from = sqlite3_column_int64(row, 3),
        .samples = reader->samples.items,
        .sample_count = reader->samples.count,
    };
    return true;
}

bool unsent_next_coverage(struct unsent_reader *reader, struct unsent_coverage *coverage)
{
    sqlite3_stmt *row = next_row(
        reader, QUERY_COVERAGE,
        "SELECT time, duration, ages_from, host_id, event_id, o.id, after_block, h.name, e.name,"
        " reason, count, hz, watched_ms, first_ms, end_ms FROM _outbox o"
        " CROSS JOIN _events e ON e.id = o.event_id CROSS JOIN _hosts h ON h.id = o.host_id"
        " ORDER BY o.id");
    if (!row)
        return false;
    /* Reports on ClickHouse find samples through their coverage, so both must be sent with the same
     * bucket, even if the samples have been rolled up in the meantime. */
    int64_t original_time = sqlite3_column_int64(row, 0);
    struct bucket bucket = {.time = original_time,
                            .duration_s = sqlite3_column_int64(row, 1),
                            .ages_from = sqlite3_column_int64(row, 2)};
    forwarding_follow_rollup(&reader->db, sqlite3_column_int64(row, 3),
                             sqlite3_column_int64(row, 4), &bucket);
    int64_t shift_ms = (original_time - bucket.time) * 1000;
    *coverage = (struct unsent_coverage){
        .time = bucket.time,
        .duration_s = bucket.duration_s,
        .ages_from = bucket.ages_from,
        .id = sqlite3_column_int64(row, 5),
        .after_block = sqlite3_column_int64(row, 6),
        .host = db_text(row, 7),
        .event = db_text(row, 8),
        .loss_reason = (const char *)sqlite3_column_text(row, 9),
        .count = (uint64_t)sqlite3_column_int64(row, 10),
        .hz = sqlite3_column_int64(row, 11),
        .watched_ms = sqlite3_column_int64(row, 12),
        .first_ms = sqlite3_column_int64(row, 13) + shift_ms,
        .end_ms = sqlite3_column_int64(row, 14) + shift_ms,
    };
    return true;
}

bool unsent_next_host(struct unsent_reader *reader, struct stored_host *host)
{
    sqlite3_stmt *row =
        next_row(reader, QUERY_HOSTS,
                 "SELECT id, name, arch, kernel, cpu_model, agent_version, cpus,"
                 " round(clock_skew * 1000), imported, last_seen, sampled, lost FROM _hosts");
    if (!row)
        return false;
    *host = (struct stored_host){
        .id = sqlite3_column_int64(row, 0),
        .host.name = db_text(row, 1),
        .host.arch = db_text(row, 2),
        .host.kernel = db_text(row, 3),
        .host.cpu_model = db_text(row, 4),
        .host.agent_version = db_text(row, 5),
        .host.cpus = (uint32_t)sqlite3_column_int64(row, 6),
        .host.skew_ms = sqlite3_column_int64(row, 7),
        .imported = sqlite3_column_int(row, 8),
        .last_seen = sqlite3_column_int64(row, 9),
        .sampled = (uint64_t)sqlite3_column_int64(row, 10),
        .lost = (uint64_t)sqlite3_column_int64(row, 11),
    };
    return true;
}

bool unsent_next_binary(struct unsent_reader *reader, struct stored_binary *binary)
{
    sqlite3_stmt *row =
        next_row(reader, QUERY_BINARIES,
                 "SELECT id, build_id, name, state, origin, last_error, path, (SELECT sum(size)"
                 "  FROM (SELECT DISTINCT sha256, size FROM _files WHERE binary_id = b.id))"
                 " FROM _described_binaries b");
    if (!row)
        return false;
    *binary = (struct stored_binary){
        .id = sqlite3_column_int64(row, 0),
        .build_id = db_text(row, 1),
        .name = db_text(row, 2),
        .state = db_text(row, 3),
        .origin = db_text(row, 4),
        .last_error = db_text(row, 5),
        .path = db_text(row, 6),
        .bytes = (uint64_t)sqlite3_column_int64(row, 7),
    };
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
        struct forwarded_names names = {.binary_row = sqlite3_column_int64(binaries, 0),
                                        .generation = sqlite3_column_int64(binaries, 1),
                                        .last_location = sqlite3_column_int64(binaries, 2)};
        sqlite3_stmt *locations =
            DB_QUERY(db,
                     "SELECT id FROM _locations WHERE binary_id = ? AND id > ? AND id <= ?"
                     " ORDER BY id LIMIT ?",
                     DB_INT(names.binary_row), DB_INT(sqlite3_column_int64(binaries, 3)),
                     DB_INT(names.last_location), DB_INT(left));
        while (db_step(db, locations)) {
            int64_t id = sqlite3_column_int64(locations, 0);
            ARRAY_PUSH(reader->renamed_locations, id);
            if (--left == 0)
                names.last_location = id;
        }
        ARRAY_PUSH(done->names, names);
    }
    sqlite3_reset(binaries);
    *location_ids = reader->renamed_locations.items;
    return reader->renamed_locations.count;
}

struct stored_series unsent_find_series(struct unsent_reader *reader, int64_t id)
{
    /* If there is no such series, `row` is NULL, and its columns read as empty and 0. */
    sqlite3_stmt *row =
        find_row(reader, QUERY_SERIES,
                 "SELECT e.name, h.name, labels, cgroup, service, container, exe, comm, thread,"
                 " state, pid FROM _series s LEFT JOIN _workloads w ON w.id = s.workload_id"
                 " LEFT JOIN _hosts h ON h.id = w.host_id LEFT JOIN _events e ON e.id = s.event_id"
                 " WHERE s.id = ?",
                 id);
    return (struct stored_series){
        .event = db_text(row, 0),
        .host = db_text(row, 1),
        .process.labels = db_text(row, 2),
        .process.cgroup = db_text(row, 3),
        .process.service = db_text(row, 4),
        .process.container = db_text(row, 5),
        .process.exe = db_text(row, 6),
        .process.comm = db_text(row, 7),
        .thread.name = db_text(row, 8),
        .thread.state = db_text(row, 9),
        .pid = sqlite3_column_int64(row, 10),
    };
}

bool unsent_find_stack(struct unsent_reader *reader, int64_t id, struct stored_stack *stack)
{
    bool found = false;
    reader->stack_locations.count = 0;
    sqlite3_stmt *query = DB_QUERY(
        &reader->db, "SELECT method, ending, locations FROM _stacks WHERE id = ?", DB_INT(id));
    while (db_step(&reader->db, query)) {
        found = true;
        stack->method = sqlite3_column_int(query, 0);
        stack->ending = sqlite3_column_int(query, 1);
        const char *text = db_text(query, 2);
        for (uint64_t location_id; stack_row_next(&text, &location_id);)
            ARRAY_PUSH(reader->stack_locations, (int64_t)location_id);
    }
    stack->location_ids = reader->stack_locations.items;
    stack->depth = reader->stack_locations.count;
    return found;
}

bool unsent_find_location(struct unsent_reader *reader, int64_t id,
                          struct stored_location *location)
{
    stop_query(reader, QUERY_FRAMES);
    sqlite3_stmt *row =
        find_row(reader, QUERY_LOCATION,
                 "SELECT kind, build_id, name, address, is_return, l.id <= named_location"
                 " FROM _locations l JOIN _binaries b ON b.id = l.binary_id WHERE l.id = ?",
                 id);
    if (!row)
        return false;
    *location = (struct stored_location){
        .kind = sqlite3_column_int(row, 0),
        .binary_id = db_text(row, 1),
        .module = db_text(row, 2),
        .offset = (uint64_t)sqlite3_column_int64(row, 3),
        .is_return = sqlite3_column_int(row, 4),
        .was_looked_up = sqlite3_column_int(row, 5),
    };
    reader->queries[QUERY_FRAMES] =
        DB_QUERY(&reader->db,
                 "SELECT function, symbol, file, line FROM _named_frames"
                 " WHERE id >= ? AND id < ? ORDER BY id",
                 DB_INT(id * FRAMES_PER_LOCATION), DB_INT((id + 1) * FRAMES_PER_LOCATION));
    return true;
}

bool unsent_next_frame(struct unsent_reader *reader, struct frame *frame)
{
    sqlite3_stmt *row = step_query(reader, QUERY_FRAMES);
    if (!row)
        return false;
    *frame = (struct frame){
        .function = db_text(row, 0),
        .symbol = db_text(row, 1),
        .file = db_text(row, 2),
        .line = (uint32_t)sqlite3_column_int64(row, 3),
    };
    return true;
}
