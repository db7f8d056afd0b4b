#include "collector/store/upkeep/aging.h"

#include "collector/store/tables/forwarding_table.h"

enum {
    STEP_ROWS = 1 << 15,
    STATEMENT_ROWS = 4, /* The cost of running one more statement, counted in rows. */
    /* An estimate of the disk space of a sample row that shares its stack with no other. It is high
     * on purpose, so that no more is deleted for --max-size than must be. */
    MAX_ROW_BYTES = 512,
    /* A rollup extends a block of packed samples that is smaller than this, and adds no new one. */
    SMALL_BLOCK_BYTES = 8192,
};

#define BUCKETS "SELECT id, time, duration, imported_at, ages_from FROM _buckets "
#define OLDEST_FIRST " ORDER BY ages_from, time LIMIT 1"

/* An SQL condition that is true for a row of _blocks that has been sent to ClickHouse. */
#define BLOCK_IS_SENT "(is_sent OR id <= (SELECT sent_block FROM _forwarding))"

void aging_deinit(struct aging *aging)
{
    sample_rows_deinit(&aging->taken);
    sample_rows_deinit(&aging->moved);
    sample_rows_deinit(&aging->rows);
    map_deinit(&aging->rolled_series);
    buffer_deinit(&aging->packed);
}

/* Runs a query that starts with BUCKETS. Returns whether it found a bucket. */
static bool read_bucket(struct db *db, sqlite3_stmt *query, struct bucket *bucket)
{
    return DB_FETCH(db, query, &bucket->id, &bucket->time, &bucket->duration_s,
                    &bucket->imported_at, &bucket->ages_from);
}

/* Returns whether the time bucket must be left alone because forwarding is on and has yet to send
 * some of its samples, or an _outbox row of a bucket that is at least as old. */
static bool awaits_forwarding(struct db *db, const struct bucket *bucket)
{
    return DB_RUN(db,
                  "SELECT 1 FROM _forwarding WHERE is_on AND"
                  " (EXISTS (SELECT 1 FROM _outbox WHERE ages_from <= ?) OR EXISTS (SELECT 1"
                  "  FROM _blocks WHERE bucket_id = ? AND id > sent_block AND NOT is_sent))",
                  DB_INT(bucket->ages_from), DB_INT(bucket->id));
}

/* Deletes one of the time bucket's blocks of packed samples, and decodes it into aging->rows and
 * aging->taken. Returns false if the bucket has no block left. */
static bool take_block(struct aging *aging, int64_t bucket_id)
{
    bool found = false;
    aging->rows.list.count = 0;
    sqlite3_stmt *query = DB_QUERY(
        aging->db,
        "DELETE FROM _blocks WHERE id = (SELECT id FROM _blocks WHERE bucket_id = ? LIMIT 1)"
        " RETURNING entries, host_id, event_id, " BLOCK_IS_SENT,
        DB_INT(bucket_id));
    while (db_step(aging->db, query)) {
        found = true;
        aging->host_id = db_int(query, 1);
        aging->event_id = db_int(query, 2);
        aging->is_sent = sqlite3_column_int(query, 3);
        sample_rows_unpack(&aging->rows, db_blob(query, 0), bucket_id, aging->event_id);
    }
    ARRAY_EACH (row, aging->rows.list)
        ARRAY_PUSH(aging->taken.list, *row);
    aging->spent_rows += aging->rows.list.count + STATEMENT_ROWS;
    return found;
}

/* Deletes a time bucket that has no samples left, with its rows in _coverage and _losses. */
static void delete_bucket(struct aging *aging, const struct bucket *bucket)
{
    struct db *db = aging->db;
    DB_RUN(db, "DELETE FROM _coverage WHERE bucket_id = ?", DB_INT(bucket->id));
    aging->spent_rows += (size_t)sqlite3_changes(db->handle);
    DB_RUN(db, "DELETE FROM _losses WHERE time = ? AND bucket_id = ?", DB_INT(bucket->time),
           DB_INT(bucket->id));
    DB_RUN(db, "DELETE FROM _buckets WHERE id = ?", DB_INT(bucket->id));
}

static uint64_t rolled_series(struct aging *aging, uint64_t series_id)
{
    uint64_t id = map_get(&aging->rolled_series, MAP_KEY(series_id, 0));
    if (id)
        return id;
    int64_t workload_id = 0;
    AUTO_FREE char *state = NULL;
    sqlite3_stmt *query = DB_QUERY(aging->db, "SELECT workload_id, state FROM _series WHERE id = ?",
                                   DB_INT(series_id));
    while (db_step(aging->db, query)) {
        workload_id = db_int(query, 0);
        string_replace(&state, db_text(query, 1));
    }
    if (!state)
        return series_id;
    id = (uint64_t)dimensions_series(&aging->writer->dimensions, workload_id, aging->event_id, -1,
                                     &(struct sampled_thread){.name = "", .state = state});
    if (id)
        map_put(&aging->rolled_series, MAP_KEY(series_id, 0), id);
    return id;
}

/* Stores the samples in aging->rows in the wider time bucket, without pids and thread names. */
static void move_block(struct aging *aging, int64_t target_id)
{
    struct db *db = aging->db;
    ARRAY_EACH (row, aging->rows.list) {
        row->keys[SAMPLE_KEY_BUCKET] = (uint64_t)target_id;
        row->keys[SAMPLE_KEY_SERIES] = rolled_series(aging, row->keys[SAMPLE_KEY_SERIES]);
        ARRAY_PUSH(aging->moved.list, *row);
    }
    sqlite3_stmt *query =
        DB_QUERY(db,
                 "DELETE FROM _blocks WHERE id = (SELECT max(id) FROM _blocks"
                 "  WHERE bucket_id = ? AND host_id = ? AND event_id = ?)"
                 " AND length(entries) < ? AND " BLOCK_IS_SENT " = ? RETURNING entries",
                 DB_INT(target_id), DB_INT(aging->host_id), DB_INT(aging->event_id),
                 DB_INT(SMALL_BLOCK_BYTES), DB_INT(aging->is_sent));
    while (db_step(db, query))
        sample_rows_unpack(&aging->rows, db_blob(query, 0), target_id, aging->event_id);
    sample_rows_merge(&aging->rows);
    sample_rows_pack(aging->rows.list.items, aging->rows.list.count, &aging->packed);
    if (aging->rows.list.count > 0)
        DB_RUN(db, "INSERT INTO _blocks VALUES (NULL, ?, ?, ?, ?, ?)", DB_INT(target_id),
               DB_INT(aging->host_id), DB_INT(aging->event_id), DB_INT(aging->is_sent),
               DB_BLOB(aging->packed.data, aging->packed.size));
}

static void roll_up_bucket(struct aging *aging, const struct bucket *bucket, int64_t width_s)
{
    struct bucket wide = *bucket;
    wide.time = bucket_start(bucket->time, width_s);
    wide.duration_s = width_s;
    wide.is_rolled_up = true;
    int64_t wide_id = dimensions_bucket(&aging->writer->dimensions, &wide);
    while (take_block(aging, bucket->id)) {
        move_block(aging, wide_id);
        if (aging->spent_rows >= STEP_ROWS)
            return;
    }
    DB_RUN(aging->db,
           "INSERT INTO _coverage SELECT ?1, host_id, event_id, hz, watched_ms, sampled,"
           " first_ms + ?2, end_ms + ?2 FROM _coverage WHERE bucket_id = ?3" COVERAGE_UPSERT,
           DB_INT(wide_id), DB_INT((bucket->time - wide.time) * 1000), DB_INT(bucket->id));
    DB_RUN(aging->db,
           "INSERT INTO _losses SELECT ?, ?, host_id, event_id, reason, count FROM _losses"
           " WHERE time = ? AND bucket_id = ? ON CONFLICT DO UPDATE SET " DB_ADD("count"),
           DB_INT(wide.time), DB_INT(wide_id), DB_INT(bucket->time), DB_INT(bucket->id));
    delete_bucket(aging, bucket);
}

bool aging_roll_up(struct aging *aging, const struct store_rollup *rollup, int64_t now)
{
    aging->spent_rows = 0;
    map_clear(&aging->rolled_series);
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket = {0};
        sqlite3_stmt *query = DB_QUERY(
            aging->db,
            BUCKETS "WHERE ages_from <= ? AND (duration, is_rolled_up) < (?, 1)" OLDEST_FIRST,
            DB_INT(now - rollup->age_s), DB_INT(rollup->width_s));
        if (!read_bucket(aging->db, query, &bucket) || awaits_forwarding(aging->db, &bucket))
            break;
        roll_up_bucket(aging, &bucket, rollup->width_s);
        /* The search for a bucket counts as work too, as it skips all the older, wider buckets. */
        aging->spent_rows += STEP_ROWS / 256;
    }
    sample_rows_subtract_samples(&aging->taken, aging->db);
    sample_rows_add_samples(&aging->moved, aging->db);
    aging->taken.list.count = aging->moved.list.count = 0;
    return aging->spent_rows > 0;
}

/* Deletes a time bucket's samples until STEP_ROWS is spent. Returns whether the bucket is gone. */
static bool drop_bucket(struct aging *aging, const struct bucket *bucket,
                        struct aging_dropped *dropped)
{
    while (take_block(aging, bucket->id)) {
        if (!aging->is_sent && forwarding_has_begun(aging->db)) {
            uint64_t count = 0;
            ARRAY_EACH (row, aging->rows.list)
                count += row->count;
            DB_RUN(aging->db, "UPDATE _forwarding SET dropped = CAST(dropped + ? AS INTEGER)",
                   DB_INT(count));
            dropped->unsent_samples += count;
        }
        if (aging->spent_rows >= STEP_ROWS)
            return false;
    }
    delete_bucket(aging, bucket);
    /* `time` is compared too, because all time buckets of one import have the same ages_from. */
    DB_RUN(aging->db, "DELETE FROM _outbox WHERE ages_from <= ? AND time >= ? AND time < ?",
           DB_INT(bucket->ages_from), DB_INT(bucket->time),
           DB_INT(bucket->time + bucket->duration_s));
    return true;
}

/* Samples are stored three times. Once some have been deleted from _blocks, this subtracts them
 * from _samples and _totals too, and deletes the stacks that no sample uses any more. */
static void subtract_deleted_samples(struct aging *aging, struct aging_dropped *dropped)
{
    sample_rows_subtract_samples(&aging->taken, aging->db);
    ARRAY_EACH (row, aging->taken.list)
        dropped->samples += row->count;
    sample_rows_subtract_totals(&aging->taken, aging->db);
    ARRAY_EACH (row, aging->taken.list)
        stack_table_delete_unused(aging->writer->stacks, (int64_t)row->keys[SAMPLE_KEY_STACK]);
    aging->taken.list.count = 0;
}

bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped)
{
    aging->spent_rows = 0;
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket = {0};
        sqlite3_stmt *query =
            DB_QUERY(aging->db, BUCKETS "WHERE ages_from <= ?" OLDEST_FIRST, DB_INT(cutoff));
        if (!read_bucket(aging->db, query, &bucket) || awaits_forwarding(aging->db, &bucket))
            break;
        dropped->buckets += drop_bucket(aging, &bucket, dropped);
    }
    subtract_deleted_samples(aging, dropped);
    return aging->spent_rows > 0;
}

bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped)
{
    aging->spent_rows = 0;
    aging->is_evicting = false;
    while (aging->spent_rows < MIN(STEP_ROWS, bytes / MAX_ROW_BYTES + 1)) {
        struct bucket bucket = {0};
        sqlite3_stmt *query =
            DB_QUERY(aging->db,
                     BUCKETS "WHERE EXISTS (SELECT 1 FROM _buckets LIMIT 1 OFFSET 1)" OLDEST_FIRST);
        if (!read_bucket(aging->db, query, &bucket))
            break;
        aging->is_evicting = !drop_bucket(aging, &bucket, dropped);
        dropped->buckets += !aging->is_evicting;
    }
    subtract_deleted_samples(aging, dropped);
    return aging->spent_rows > 0;
}
