#include "collector/clickhouse/forward/parcel.h"

#include <jansson.h>

#include "collector/clickhouse/client/row_binary.h"
#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/forward/stacks.h"
#include "collector/store/sqlite/block.h"
#include "collector/store/write/forwarding.h"
#include "shared/base/clock.h"

#define MAX_PARCEL_BYTES (48 * MIB)
#define MAX_OUTBOX_BYTES (MAX_PARCEL_BYTES / 4)
#define KNOWN_BYTES (48 * MIB) /* Two million entries. */
#define SERIES_COLUMNS                                                                       \
    "event, host, labels, label_keys, label_values, cgroup, service, container, exe, comm, " \
    "thread, pid, state"

enum {
    MAX_DAYS = 32, /* Newer servers refuse an insert into more than 100 partitions. */
};

const char *const parcel_tables[PARCEL_TABLE_COUNT] = {
    [PARCEL_LOCATIONS] =
        ("_locations (day, id, version, kind, module, build_id, address, functions, "
         "symbols, files, lines)"),
    [PARCEL_STACKS] = "_stacks (day, id, method, ending, locations)",
    [PARCEL_SERIES] = ("_series (day, " SERIES_COLUMNS ")"),
    [PARCEL_BINARIES] =
        ("_binaries (store, version, build_id, name, state, origin, last_error, path, "
         "bytes, day)"),
    [PARCEL_HOSTS] = ("_hosts (store, version, host, arch, kernel, cpu_model, agent_version, cpus, "
                      "imported, last_seen, clock_skew_ms, sampled, lost)"),
    [PARCEL_COVERAGE] =
        ("_coverage (day, attempt, time, event, host, store, duration, hz, watched_ms, "
         "first_ms, end_ms, sampled)"),
    [PARCEL_LOSSES] = "_losses (day, attempt, time, event, host, reason, count)",
    [PARCEL_SAMPLES] = ("_samples (day, attempt, hour, time, duration, " SERIES_COLUMNS
                        ", stack_id, count, weight)"),
};

void parcel_init(struct parcel *parcel, struct db *db, uint64_t store)
{
    *parcel = (struct parcel){db, store};
    id_cache_init(&parcel->known, KNOWN_BYTES);
}

void parcel_deinit(struct parcel *parcel)
{
    for (size_t i = 0; i < PARCEL_TABLE_COUNT; i++)
        buffer_deinit(&parcel->rows[i]);
    ARRAY_FREE(parcel->done.names);
    id_cache_deinit(&parcel->known);
    map_deinit(&parcel->series);
    buffer_deinit(&parcel->series_columns);
    ARRAY_FREE(parcel->location_ids);
}

void parcel_forget(struct parcel *parcel)
{
    id_cache_clear(&parcel->known);
}

static size_t count_bytes(const struct parcel *parcel)
{
    size_t bytes = 0;
    for (size_t i = 0; i < PARCEL_TABLE_COUNT; i++)
        bytes += parcel->rows[i].size;
    return bytes;
}

bool parcel_is_empty(const struct parcel *parcel)
{
    return count_bytes(parcel) == 0;
}

static bool has_room(struct parcel *parcel)
{
    bool is_full = count_bytes(parcel) >= MAX_PARCEL_BYTES;
    parcel->is_full |= is_full;
    return !is_full && !parcel->db->failed;
}

struct map_key parcel_key(enum parcel_table table, int64_t id, uint32_t day)
{
    uint64_t words[] = {(uint64_t)table << 32 | day, (uint64_t)id};
    return map_key_of_bytes(words, sizeof words);
}

uint32_t parcel_day(int64_t time)
{
    return (uint32_t)(MAX(time, 0) / CLICKHOUSE_DAY_S);
}

static void put_labels(struct buffer *out, const char *text)
{
    json_auto_t *labels = json_loads(text, 0, NULL);
    const char *key;
    const json_t *value;
    row_put_text(out, text);
    buffer_append_varint(out, json_object_size(labels));
    json_object_foreach(labels, key, value) row_put_text(out, key);
    buffer_append_varint(out, json_object_size(labels));
    json_object_foreach(labels, key, value) row_put_text(out, json_string_value(value) ?: "");
}

static void put_series(struct db *db, uint64_t id, struct buffer *out)
{
    sqlite3_stmt *query = DB_QUERY(
        db,
        "SELECT e.name, h.name, w.labels, w.cgroup, w.service, w.container, w.exe, w.comm,"
        " s.thread, s.pid, s.state FROM (SELECT ? AS id) LEFT JOIN _series s USING (id)"
        " LEFT JOIN _workloads w ON w.id = s.workload_id LEFT JOIN _hosts h ON h.id = w.host_id"
        " LEFT JOIN _events e ON e.id = s.event_id",
        DB_INT(id));
    while (db_step(db, query)) {
        row_put_text(out, db_text(query, 0));
        row_put_text(out, db_text(query, 1));
        put_labels(out, db_text(query, 2));
        for (int column = 3; column <= 8; column++)
            row_put_text(out, db_text(query, column));
        row_put_64(out, (uint64_t)sqlite3_column_int64(query, 9));
        row_put_text(out, db_text(query, 10));
    }
}

/* The encoded columns, valid until the next call. */
static struct cursor find_series(struct parcel *parcel, uint64_t id, uint32_t day)
{
    struct buffer *all = &parcel->series_columns;
    uint64_t range = map_get(&parcel->series, MAP_KEY(id, 0));
    if (!range) {
        size_t start = all->size;
        put_series(parcel->db, id, all);
        range = (uint64_t)start << 32 | (all->size - start);
        if (range)
            map_put(&parcel->series, MAP_KEY(id, 0), range);
    }
    struct cursor columns =
        cursor_over(buffer_reserve(all, 0) - all->size + (range >> 32), (uint32_t)range);
    struct map_key key = parcel_key(PARCEL_SERIES, (int64_t)id, day);
    if (!id_cache_get(&parcel->known, key)) {
        row_put_32(&parcel->rows[PARCEL_SERIES], day);
        buffer_append(&parcel->rows[PARCEL_SERIES], columns.at, columns.left);
        id_cache_put(&parcel->known, key, 1);
    }
    return columns;
}

static void add_block(struct parcel *parcel, struct cursor block, int64_t time, int64_t duration,
                      uint32_t day)
{
    struct buffer *out = &parcel->rows[PARCEL_SAMPLES];
    for (struct block_group group; block_next_group(&block, &group);) {
        struct cursor series = find_series(parcel, group.series_id, day);
        while (block_next_entry(&group)) {
            row_put_32(out, day);
            row_put_64(out, parcel->attempt);
            row_put_64(out, (uint64_t)(time / CLICKHOUSE_HOUR_S));
            row_put_64(out, (uint64_t)time);
            row_put_32(out, (uint64_t)duration);
            buffer_append(out, series.at, series.left);
            row_put_64(out, stacks_add(parcel, (int64_t)group.stack_id, day));
            row_put_64(out, group.count);
            row_put_64(out, group.weight);
        }
    }
}

static bool admits_day(struct parcel *parcel, struct map *days, uint32_t day)
{
    map_put(days, MAP_KEY(day, 0), 1);
    parcel->is_full |= days->count > MAX_DAYS;
    return days->count <= MAX_DAYS;
}

static void add_blocks(struct parcel *parcel)
{
    struct db *db = parcel->db;
    SCOPED(map) days = {0};
    parcel->done.last_block = DB_RUN(db, "SELECT sent_block FROM _forwarding");
    sqlite3_stmt *query =
        DB_QUERY(db,
                 "SELECT k.id, k.is_sent, b.ages_from, b.time, b.duration, k.entries"
                 " FROM _blocks k CROSS JOIN _buckets b ON b.id = k.bucket_id"
                 " WHERE k.id > ? ORDER BY k.id",
                 DB_INT(parcel->done.last_block));
    while (has_room(parcel) && db_step(db, query)) {
        uint32_t day = parcel_day(sqlite3_column_int64(query, 2));
        if (!admits_day(parcel, &days, day))
            break;
        const void *bytes = sqlite3_column_blob(query, 5);
        if (!sqlite3_column_int(query, 1))
            add_block(parcel, cursor_over(bytes, (size_t)sqlite3_column_bytes(query, 5)),
                      sqlite3_column_int64(query, 3), sqlite3_column_int64(query, 4), day);
        parcel->done.last_block = sqlite3_column_int64(query, 0);
    }
    sqlite3_reset(query);
}

enum outbox_column {
    OUTBOX_ID,
    OUTBOX_AFTER_BLOCK,
    OUTBOX_AGES_FROM,
    OUTBOX_TIME,
    OUTBOX_DURATION,
    OUTBOX_HOST_ID,
    OUTBOX_EVENT_ID,
    OUTBOX_HZ,
    OUTBOX_WATCHED_MS,
    OUTBOX_FIRST_MS,
    OUTBOX_END_MS,
    OUTBOX_COUNT,
    OUTBOX_REASON,
    OUTBOX_HOST,
    OUTBOX_EVENT,
};

/* Reports find samples through their coverage, so both must name the same bucket. */
static struct bucket bucket_of_outbox_row(struct db *db, sqlite3_stmt *row)
{
    struct bucket bucket = {sqlite3_column_int64(row, OUTBOX_TIME),
                            sqlite3_column_int64(row, OUTBOX_DURATION),
                            .ages_from = sqlite3_column_int64(row, OUTBOX_AGES_FROM)};
    forwarding_follow_rollup(db, sqlite3_column_int64(row, OUTBOX_HOST_ID),
                             sqlite3_column_int64(row, OUTBOX_EVENT_ID), &bucket);
    return bucket;
}

static void put_watched_time(struct buffer *out, sqlite3_stmt *row, const struct bucket *bucket)
{
    int64_t lead_ms = (sqlite3_column_int64(row, OUTBOX_TIME) - bucket->time) * 1000;
    row_put_32(out, (uint64_t)bucket->duration_s);
    row_put_32(out, (uint64_t)sqlite3_column_int64(row, OUTBOX_HZ));
    row_put_64(out, (uint64_t)sqlite3_column_int64(row, OUTBOX_WATCHED_MS));
    row_put_64(out, (uint64_t)(lead_ms + sqlite3_column_int64(row, OUTBOX_FIRST_MS)));
    row_put_64(out, (uint64_t)(lead_ms + sqlite3_column_int64(row, OUTBOX_END_MS)));
}

/* Coverage travels with its samples, so that cores are right while a backlog is being sent. It has
 * a budget of its own, or full parcels would leave it behind. */
static void add_outbox(struct parcel *parcel)
{
    struct db *db = parcel->db;
    SCOPED(map) days = {0};
    int64_t last_block = parcel->is_full ? parcel->done.last_block : INT64_MAX;
    sqlite3_stmt *query = DB_QUERY(
        db, "SELECT o.id, after_block, ages_from, time, duration, host_id, event_id, hz,"
            " watched_ms, first_ms, end_ms, count, reason, h.name, e.name FROM _outbox o"
            " CROSS JOIN _events e ON e.id = o.event_id CROSS JOIN _hosts h ON h.id = o.host_id"
            " ORDER BY o.id");
    while (db_step(db, query) && sqlite3_column_int64(query, OUTBOX_AFTER_BLOCK) <= last_block) {
        bool is_loss = sqlite3_column_type(query, OUTBOX_REASON) != SQLITE_NULL;
        struct buffer *out = &parcel->rows[is_loss ? PARCEL_LOSSES : PARCEL_COVERAGE];
        struct bucket bucket = bucket_of_outbox_row(db, query);
        uint32_t day = parcel_day(bucket.ages_from);
        parcel->is_full |= out->size >= MAX_OUTBOX_BYTES;
        if (out->size >= MAX_OUTBOX_BYTES || !admits_day(parcel, &days, day))
            break;
        row_put_32(out, day);
        row_put_64(out, parcel->attempt);
        row_put_64(out, (uint64_t)bucket.time);
        row_put_text(out, db_text(query, OUTBOX_EVENT));
        row_put_text(out, db_text(query, OUTBOX_HOST));
        if (is_loss) {
            row_put_text(out, db_text(query, OUTBOX_REASON));
        } else {
            row_put_64(out, parcel->store);
            put_watched_time(out, query, &bucket);
        }
        row_put_64(out, (uint64_t)sqlite3_column_int64(query, OUTBOX_COUNT));
        parcel->done.last_outbox = sqlite3_column_int64(query, OUTBOX_ID);
    }
    sqlite3_reset(query);
}

/* Adds the rows that differ from when they were last sent. The query gives an id, and then text and
 * integers that are never NULL. */
static void add_changed(struct parcel *parcel, enum parcel_table table, sqlite3_stmt *query)
{
    struct buffer *out = &parcel->rows[table];
    while (db_step(parcel->db, query)) {
        size_t row_start = out->size;
        row_put_64(out, parcel->store);
        row_put_64(out, parcel->now_ms);
        size_t start = out->size;
        for (int column = 1; column < sqlite3_column_count(query); column++) {
            if (sqlite3_column_type(query, column) == SQLITE_TEXT)
                row_put_text(out, db_text(query, column));
            else
                row_put_64(out, (uint64_t)sqlite3_column_int64(query, column));
        }
        struct map_key key = parcel_key(table, sqlite3_column_int64(query, 0), 0);
        int64_t known = id_cache_get(&parcel->known, key);
        int64_t hash = (int64_t)(map_key_of_bytes(out->data + start, out->size - start).low | 1);
        if (known == hash) {
            out->size = row_start;
            continue;
        }
        if (known)
            id_cache_remove(&parcel->known, key, known);
        id_cache_put(&parcel->known, key, hash);
    }
}

void parcel_fill(struct parcel *parcel, uint64_t attempt)
{
    for (size_t i = 0; i < PARCEL_TABLE_COUNT; i++)
        parcel->rows[i].size = 0;
    map_clear(&parcel->series);
    parcel->series_columns.size = parcel->done.names.count = 0;
    parcel->done.kind = FORWARDING_DONE;
    parcel->done.last_outbox = 0;
    parcel->is_full = false;
    parcel->attempt = attempt;
    parcel->now_ms = MAX((uint64_t)clock_wall_ms(), parcel->now_ms + 1);

    stacks_add_new_names(parcel);
    add_blocks(parcel);
    add_outbox(parcel);
    add_changed(parcel, PARCEL_HOSTS,
                DB_QUERY(parcel->db,
                         "SELECT id, name, coalesce(arch, ''), coalesce(kernel, ''),"
                         " coalesce(cpu_model, ''), coalesce(agent_version, ''), cpus, imported,"
                         " last_seen, round(clock_skew * 1000), sampled, lost FROM _hosts"));
    add_changed(parcel, PARCEL_BINARIES,
                DB_QUERY(parcel->db,
                         "SELECT id, build_id, coalesce(name, ''), state, coalesce(origin, ''),"
                         " coalesce(last_error, ''), coalesce(path, ''), (SELECT sum(size) FROM"
                         "  (SELECT DISTINCT sha256, size FROM _files WHERE binary_id = b.id)), ?"
                         " FROM _described_binaries b",
                         DB_INT(parcel_day((int64_t)parcel->now_ms / 1000))));
}
