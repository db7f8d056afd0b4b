#include "collector/store/upkeep/aging.h"

#include "collector/store/tables/forwarding_table.h"
#include "collector/store/tables/sample_rows.h"

enum {
    STEP_ROWS = 1 << 15,
    STATEMENT_ROWS = 4, /* The cost of running one more statement, counted in rows. */
    /* An estimate of the disk space of a row that has a stack to itself. It is high on purpose, so
     * that eviction does not delete more than it must. */
    MAX_ROW_BYTES = 512,
    /* A rolled-up block below this size is merged with the next block of the same host and
     * event. */
    SMALL_BLOCK_BYTES = 8192,
};

#define BUCKETS "SELECT id, time, duration, imported_at, ages_from FROM _buckets "
#define OLDEST_FIRST " ORDER BY ages_from, time LIMIT 1"

struct aging {
    struct db *db;
    struct dimensions *dimensions;
    struct stack_table *stacks;
    bool is_evicting;

    /* The state of the current step. `taken` holds the rows of the deleted blocks, and `moved`
     * holds the same rows under their new bucket and series. */
    size_t spent_rows;
    struct sample_rows taken, moved;
    /* Maps a series id to the id of that series without pid and thread. */
    struct map rolled_series;

    /* The block that take_block deleted last. */
    int64_t host_id, event_id;
    bool is_sent;
    struct sample_rows rows;
    struct buffer packed;
};

struct aging *aging_create(struct db *db, struct sample_writer *writer)
{
    struct aging *aging = NEW(struct aging);
    aging->db = db;
    aging->dimensions = sample_writer_dimensions(writer);
    aging->stacks = sample_writer_stacks(writer);
    return aging;
}

void aging_destroy(struct aging *aging)
{
    if (!aging)
        return;
    sample_rows_deinit(&aging->taken);
    sample_rows_deinit(&aging->moved);
    sample_rows_deinit(&aging->rows);
    map_deinit(&aging->rolled_series);
    buffer_deinit(&aging->packed);
    free(aging);
}

/* Runs a query that starts with BUCKETS. Returns the id of the bucket that it found, or 0. */
static int64_t read_bucket(struct db *db, sqlite3_stmt *query, struct bucket *bucket)
{
    int64_t id = 0;
    while (db_step(db, query)) {
        id = sqlite3_column_int64(query, 0);
        *bucket = (struct bucket){
            .time = sqlite3_column_int64(query, 1),
            .duration_s = sqlite3_column_int64(query, 2),
            .imported_at = sqlite3_column_int64(query, 3),
            .ages_from = sqlite3_column_int64(query, 4),
        };
    }
    return id;
}

/* Deletes one of the bucket's blocks and loads it as the current block. Returns false if the bucket
 * has no blocks left. */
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
        aging->host_id = sqlite3_column_int64(query, 1);
        aging->event_id = sqlite3_column_int64(query, 2);
        aging->is_sent = sqlite3_column_int(query, 3);
        sample_rows_unpack(&aging->rows, db_blob(query, 0), bucket_id, aging->event_id);
    }
    ARRAY_EACH (row, aging->rows.list)
        ARRAY_PUSH(aging->taken.list, *row);
    aging->spent_rows += aging->rows.list.count + STATEMENT_ROWS;
    return found;
}

/* Deletes a bucket that has no blocks left, with its coverage and losses. */
static void delete_bucket(struct aging *aging, int64_t id, const struct bucket *bucket)
{
    struct db *db = aging->db;
    DB_RUN(db, "DELETE FROM _coverage WHERE bucket_id = ?", DB_INT(id));
    aging->spent_rows += (size_t)sqlite3_changes(db->handle);
    DB_RUN(db, "DELETE FROM _losses WHERE time = ? AND bucket_id = ?", DB_INT(bucket->time),
           DB_INT(id));
    DB_RUN(db, "DELETE FROM _buckets WHERE id = ?", DB_INT(id));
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
        workload_id = sqlite3_column_int64(query, 0);
        string_replace(&state, db_text(query, 1));
    }
    if (!state)
        return series_id;
    id = (uint64_t)dimensions_series(aging->dimensions, workload_id, aging->event_id, -1,
                                     &(struct sampled_thread){.name = "", .state = state});
    if (id)
        map_put(&aging->rolled_series, MAP_KEY(series_id, 0), id);
    return id;
}

/* Stores the current block in the target bucket, without pids and thread names. */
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

static void roll_up_bucket(struct aging *aging, int64_t id, const struct bucket *bucket,
                           int64_t width_s)
{
    struct bucket wide = {
        .time = bucket_start(bucket->time, width_s),
        .duration_s = width_s,
        .imported_at = bucket->imported_at,
        .ages_from = bucket->ages_from,
        .is_rolled_up = true,
    };
    int64_t wide_id = dimensions_bucket(aging->dimensions, &wide);
    while (take_block(aging, id)) {
        move_block(aging, wide_id);
        if (aging->spent_rows >= STEP_ROWS)
            return;
    }
    DB_RUN(aging->db,
           "INSERT INTO _coverage SELECT ?1, host_id, event_id, hz, watched_ms, sampled,"
           " first_ms + ?2, end_ms + ?2 FROM _coverage WHERE bucket_id = ?3" COVERAGE_UPSERT,
           DB_INT(wide_id), DB_INT((bucket->time - wide.time) * 1000), DB_INT(id));
    DB_RUN(aging->db,
           "INSERT INTO _losses SELECT ?, ?, host_id, event_id, reason, count FROM _losses"
           " WHERE time = ? AND bucket_id = ? ON CONFLICT DO UPDATE SET " DB_ADD("count"),
           DB_INT(wide.time), DB_INT(wide_id), DB_INT(bucket->time), DB_INT(id));
    delete_bucket(aging, id, bucket);
}

bool aging_roll_up(struct aging *aging, const struct store_rollup *rollup, int64_t now)
{
    aging->spent_rows = 0;
    map_clear(&aging->rolled_series);
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket;
        sqlite3_stmt *query = DB_QUERY(
            aging->db,
            BUCKETS "WHERE ages_from <= ? AND (duration, is_rolled_up) < (?, 1)" OLDEST_FIRST,
            DB_INT(now - rollup->age_s), DB_INT(rollup->width_s));
        int64_t id = read_bucket(aging->db, query, &bucket);
        if (!id || forwarding_holds(aging->db, id, bucket.ages_from))
            break;
        roll_up_bucket(aging, id, &bucket, rollup->width_s);
        /* Finding each bucket counts as work too, because the query has to skip all the older
         * buckets that are already wide enough. */
        aging->spent_rows += STEP_ROWS / 256;
    }
    sample_rows_subtract_samples(&aging->taken, aging->db);
    sample_rows_add_samples(&aging->moved, aging->db);
    aging->taken.list.count = aging->moved.list.count = 0;
    return aging->spent_rows > 0;
}

/* Deletes as much of the bucket as the step allows. Returns whether the whole bucket is gone. */
static bool drop_bucket(struct aging *aging, int64_t id, const struct bucket *bucket,
                        struct aging_dropped *dropped)
{
    while (take_block(aging, id)) {
        if (!aging->is_sent && forwarding_has_begun(aging->db)) {
            uint64_t count = 0;
            ARRAY_EACH (row, aging->rows.list)
                count += row->count;
            forwarding_drop_samples(aging->db, count);
            dropped->unsent_samples += count;
        }
        if (aging->spent_rows >= STEP_ROWS)
            return false;
    }
    delete_bucket(aging, id, bucket);
    forwarding_drop_coverage(aging->db, bucket);
    return true;
}

/* Subtracts the deleted blocks from _samples and _totals, and deletes the stacks that lost their
 * last sample. */
static void subtract_taken(struct aging *aging, struct aging_dropped *dropped)
{
    sample_rows_subtract_samples(&aging->taken, aging->db);
    ARRAY_EACH (row, aging->taken.list)
        dropped->samples += row->count;
    sample_rows_subtract_totals(&aging->taken, aging->db);
    ARRAY_EACH (row, aging->taken.list)
        stack_table_delete_unused(aging->stacks, (int64_t)row->keys[SAMPLE_KEY_STACK]);
    aging->taken.list.count = 0;
}

bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped)
{
    aging->spent_rows = 0;
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket;
        sqlite3_stmt *query =
            DB_QUERY(aging->db, BUCKETS "WHERE ages_from <= ?" OLDEST_FIRST, DB_INT(cutoff));
        int64_t id = read_bucket(aging->db, query, &bucket);
        if (!id || forwarding_holds(aging->db, id, bucket.ages_from))
            break;
        dropped->buckets += drop_bucket(aging, id, &bucket, dropped);
    }
    subtract_taken(aging, dropped);
    return aging->spent_rows > 0;
}

bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped)
{
    aging->spent_rows = 0;
    aging->is_evicting = false;
    while (aging->spent_rows < MIN(STEP_ROWS, bytes / MAX_ROW_BYTES + 1)) {
        struct bucket bucket;
        sqlite3_stmt *query =
            DB_QUERY(aging->db,
                     BUCKETS "WHERE EXISTS (SELECT 1 FROM _buckets LIMIT 1 OFFSET 1)" OLDEST_FIRST);
        int64_t id = read_bucket(aging->db, query, &bucket);
        if (!id)
            break;
        aging->is_evicting = !drop_bucket(aging, id, &bucket, dropped);
        dropped->buckets += !aging->is_evicting;
    }
    subtract_taken(aging, dropped);
    return aging->spent_rows > 0;
}

bool aging_is_evicting(const struct aging *aging)
{
    return aging->is_evicting;
}
