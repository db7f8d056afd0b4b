#include "collector/store/upkeep/aging.h"

#include <sys/random.h>

#include "collector/store/tables/claims.h"
#include "collector/store/tables/forwarding_table.h"
#include "collector/store/tables/span_table.h"
#include "shared/base/sort.h"

enum {
    STEP_ROWS = 1 << 17,
    BLOCK_COST_IN_ROWS = 64,
    /* The search for a bucket counts as work too, as it skips all the older ones that are done. */
    SEARCH_COST_IN_ROWS = STEP_ROWS / 256,
    /* One merge of a rollup takes at most this much. */
    MAX_MERGED_BUCKETS = 512,
    MAX_MERGED_ROWS = 1 << 19,
    /* An estimate of the disk space of a sample row that shares its stack with no other. It is high
     * on purpose, so that no more is deleted for --max-size than must be. */
    MAX_ROW_BYTES = 128,
};

/* A block is not thinned again for less than this factor. */
#define LEAST_FACTOR 1.25

#define BUCKETS "SELECT id, time, duration, imported_at, ages_from, thinned_by FROM _buckets b "
#define OLDEST_FIRST " ORDER BY ages_from, time LIMIT 1"
#define HAS_UNSENT_PARTS "EXISTS (SELECT 1 FROM _outbox WHERE bucket_id = b.id)"
/* Is true for the buckets that are due for a rollup with the cutoff ?1 and the width ?2. */
#define IS_NARROW "ages_from <= ?1 AND (duration, is_rolled_up) < (?2, 1)"

void aging_deinit(struct aging *aging)
{
    block_deinit(&aging->block);
    map_deinit(&aging->series);
}

static void start_call(struct aging *aging)
{
    aging_deinit(aging);
    aging->spent_rows = 0;
}

/* Reads the next row of a query that starts with BUCKETS. Returns whether there is one. */
static bool next_bucket(struct db *db, sqlite3_stmt *row, struct bucket *bucket)
{
    if (!db_step(db, row))
        return false;
    *bucket = (struct bucket){db_int(row, 0), db_int(row, 1), db_int(row, 2),
                              db_int(row, 3), db_int(row, 4), db_int(row, 5)};
    return true;
}

static bool read_bucket(struct db *db, sqlite3_stmt *query, struct bucket *bucket)
{
    bool is_found = next_bucket(db, query, bucket);
    sqlite3_reset(query);
    return is_found;
}

/* Returns whether forwarding is on and has yet to send some of the bucket. */
static bool awaits_forwarding(struct db *db, const struct bucket *bucket)
{
    return DB_RUN(db,
                  "SELECT 1 FROM _forwarding, _buckets b WHERE b.id = ? AND is_on"
                  " AND (" HAS_UNSENT_PARTS " OR EXISTS (SELECT 1 FROM _blocks"
                  "  WHERE bucket_id = b.id AND +id > sent_block AND NOT is_sent))",
                  DB_INT(bucket->id));
}

/* Moves *key to the bucket's next block. Start with a host_id of 0. Returns false at the end. */
static bool next_key(struct db *db, struct block_key *key)
{
    sqlite3_stmt *row =
        DB_QUERY(db,
                 "SELECT host_id, event_id FROM _blocks WHERE bucket_id = ?"
                 " AND (host_id, event_id) > (?, ?) ORDER BY 1, 2 LIMIT 1",
                 DB_INT(key->bucket_id), DB_INT(key->host_id), DB_INT(key->event_id));
    return DB_FETCH(db, row, &key->host_id, &key->event_id);
}

/* Reads a block into aging->block, and returns whether it exists. */
static bool read_block(struct aging *aging, struct block_key key)
{
    bool is_found = block_table_find(&aging->writer->blocks, key, &aging->block);
    aging->spent_rows += is_found ? aging->block.rows.count + BLOCK_COST_IN_ROWS : 1;
    return is_found;
}

static uint64_t rolled_series(struct aging *aging, uint64_t series_id)
{
    uint64_t id = map_get(&aging->series, MAP_KEY(series_id, 0));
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
    id = (uint64_t)dimensions_series(&aging->writer->dimensions, workload_id,
                                     aging->block.key.event_id, -1,
                                     &(struct sampled_thread){.name = "", .state = state});
    if (id)
        map_put(&aging->series, MAP_KEY(series_id, 0), id);
    return id;
}

typedef ARRAY(struct bucket) bucket_list;

/* Merges one host's blocks of one event into the wide bucket, without pids and thread names. */
static void merge_blocks(struct aging *aging, const bucket_list *buckets, const struct bucket *wide,
                         struct block_key key)
{
    key.bucket_id = wide->id;
    struct block_merge merge = {.result.key = key};
    if (read_block(aging, key))
        block_merge_take(&merge, &aging->block, 0);
    size_t row_limit = merge.result.rows.count + MAX_MERGED_ROWS;
    ARRAY_EACH (bucket, *buckets) {
        key.bucket_id = bucket->id;
        if (merge.result.rows.count >= row_limit || !read_block(aging, key))
            continue;
        for (size_t i = 0, from = 0, to = 0; i < aging->block.rows.count; i++) {
            struct thinning_row *row = &aging->block.rows.items[i];
            to = row->series_id == from ? to : rolled_series(aging, row->series_id);
            from = row->series_id;
            row->series_id = to;
        }
        block_merge_take_rolled_up(&aging->writer->blocks, &merge, &aging->block,
                                   (bucket->time - wide->time) * 1000);
    }
    block_merge_finish(&aging->writer->blocks, &merge);
    /* Unsent parts stay with the bucket that has their samples. Only the first bucket has any. */
    DB_RUN(aging->db,
           "UPDATE _outbox SET bucket_id = ? WHERE (bucket_id, host_id, event_id) = (?, ?, ?)",
           DB_INT(wide->id), DB_INT(buckets->items->id), DB_INT(key.host_id), DB_INT(key.event_id));
}

/* Moves the blocks of the oldest narrow bucket into the wide one. Those of the same host in later
 * buckets go along, so that the wide block is not written again for each of them. */
static void roll_up_bucket(struct aging *aging, const struct bucket *oldest, int64_t cutoff,
                           int64_t width_s)
{
    struct db *db = aging->db;
    struct bucket wide = *oldest;
    wide.time = bucket_start(oldest->time, width_s);
    wide.duration_s = width_s;
    wide.is_rolled_up = true;

    AUTO_FREE bucket_list buckets = {0};
    ARRAY_PUSH(buckets, *oldest);
    struct block_key key = {oldest->id};
    bool has_block = next_key(db, &key);
    sqlite3_stmt *row =
        DB_QUERY(db,
                 BUCKETS "WHERE +" IS_NARROW " AND time > ?3 AND time < ?4 AND imported_at = ?5"
                         " AND NOT " HAS_UNSENT_PARTS " ORDER BY time LIMIT ?6",
                 DB_INT(cutoff), DB_INT(width_s), DB_INT(oldest->time), DB_INT(wide.time + width_s),
                 DB_INT(oldest->imported_at), DB_INT(has_block ? MAX_MERGED_BUCKETS : 0));
    for (struct bucket later; next_bucket(db, row, &later);) {
        if (awaits_forwarding(db, &later))
            continue;
        ARRAY_PUSH(buckets, later);
        wide.ages_from = MAX(wide.ages_from, later.ages_from);
        wide.thinned_by = MIN(wide.thinned_by, later.thinned_by);
    }
    wide.id = dimensions_bucket(&aging->writer->dimensions, &wide);
    for (; has_block && aging->spent_rows < STEP_ROWS; has_block = next_key(db, &key))
        merge_blocks(aging, &buckets, &wide, key);

    if (!has_block)
        DB_RUN(db, "DELETE FROM _buckets WHERE id = ?", DB_INT(oldest->id));
}

bool aging_roll_up(struct aging *aging, int64_t width_s, int64_t cutoff)
{
    start_call(aging);
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket;
        sqlite3_stmt *query = DB_QUERY(aging->db, BUCKETS "WHERE " IS_NARROW OLDEST_FIRST,
                                       DB_INT(cutoff), DB_INT(width_s));
        if (!read_bucket(aging->db, query, &bucket) || awaits_forwarding(aging->db, &bucket))
            break;
        roll_up_bucket(aging, &bucket, cutoff, width_s);
        aging->spent_rows += SEARCH_COST_IN_ROWS;
    }
    return aging->spent_rows > 0;
}

/* Returns a number that is equal for the series of one service and label set. */
static uint64_t stratum_of(struct aging *aging, uint64_t series_id)
{
    uint64_t *stratum = map_slot(&aging->series, MAP_KEY(series_id, 0));
    if (!*stratum) {
        sqlite3_stmt *row =
            DB_QUERY(aging->db,
                     "SELECT labels || service FROM _series s"
                     " CROSS JOIN _workloads w ON w.id = workload_id WHERE s.id = ?",
                     DB_INT(series_id));
        *stratum = map_key_of_string(db_step(aging->db, row) ? db_text(row, 0) : "").low | 1;
    }
    return *stratum;
}

/* Thins each stratum of the block's rows by itself. */
static void thin_rows(struct aging *aging, struct block *block, double factor)
{
    AUTO_FREE ARRAY(struct ordered_row {
        uint64_t stratum;
        struct thinning_row row;
    }) ordered = {0};
    ARRAY_EACH (row, block->rows)
        ARRAY_PUSH(ordered, (struct ordered_row){stratum_of(aging, row->series_id), *row});
    RADIX_SORT(ordered, row.stack_id);
    RADIX_SORT(ordered, stratum);

    uint64_t seed = 0;
    getrandom(&seed, sizeof(seed), 0);
    block->rows.count = 0;
    for (size_t first = 0, end = 0; first < ordered.count; first = end) {
        struct thinning_row *rows = block->rows.items + block->rows.count;
        for (; end < ordered.count && ordered.items[end].stratum == ordered.items[first].stratum;
             end++)
            rows[end - first] = ordered.items[end].row;
        block->rows.count += thinning_run(rows, end - first, factor, hash_word(seed + first));
    }
}

static void thin_block(struct aging *aging, struct block_key key, int64_t factor)
{
    struct block_table *table = &aging->writer->blocks;
    struct block *block = &aging->block;
    double remaining_factor = (double)factor / block->thinned_by;
    size_t row_count = block->rows.count;
    struct block_merge merge = {.result.key = key};
    block_merge_take(&merge, block, 0);
    thin_rows(aging, &merge.result, remaining_factor);
    if (merge.result.rows.count < row_count) {
        change_log_add(&table->log, &merge.result, false);
        change_log_add(&table->log, block, true);
        DB_RUN(aging->db, "UPDATE _store SET has_thinned = 1");
    } else {
        /* Nothing would be saved, so the exact rows stay. */
        memcpy(merge.result.rows.items, block->rows.items, row_count * sizeof(*block->rows.items));
    }
    aging->thinned.rows_before += row_count;
    aging->thinned.rows_after += merge.result.rows.count;
    merge.result.thinned_by = (double)factor;
    block_merge_finish(table, &merge);
}

static void thin_bucket(struct aging *aging, const struct bucket *bucket, int64_t factor)
{
    struct db *db = aging->db;
    struct block_key key = {bucket->id};
    while (aging->spent_rows < STEP_ROWS) {
        sqlite3_stmt *row = DB_QUERY(
            db,
            "SELECT host_id, event_id FROM _blocks WHERE bucket_id = ? AND (host_id, event_id) >"
            " (?, ?) AND chunks > 0 AND thinned_by < ? ORDER BY 1, 2 LIMIT 1",
            DB_INT(bucket->id), DB_INT(key.host_id), DB_INT(key.event_id),
            DB_REAL((double)factor / LEAST_FACTOR));
        if (!DB_FETCH(db, row, &key.host_id, &key.event_id)) {
            DB_RUN(db, "UPDATE _buckets SET thinned_by = ? WHERE id = ?", DB_INT(factor),
                   DB_INT(bucket->id));
            aging->thinned.buckets++;
            return;
        }
        if (read_block(aging, key) && aging->block.rows.count > 0)
            thin_block(aging, key, factor);
    }
}

/* Returns whether the bucket is old enough for a rollup. That should come before thinning, because
 * it adds up equal rows without any error, and a narrow bucket may have too few rows to thin. */
static bool awaits_rollup(const struct bucket *bucket, const struct store_policy *policy,
                          int64_t now)
{
    for (size_t i = 0; i < policy->rollup_count; i++)
        if (bucket->ages_from <= now - policy->rollups[i].age_s &&
            bucket->duration_s < policy->rollups[i].width_s)
            return true;
    return false;
}

bool aging_thin(struct aging *aging, const struct store_policy *policy, int64_t now)
{
    struct db *db = aging->db;
    start_call(aging);
    for (size_t i = policy->thinning_count; i-- > 0;) {
        const struct store_thinning *thinning = &policy->thinnings[i];
        /* Parts in _outbox need all their stacks, so their buckets are left alone. */
        sqlite3_stmt *row =
            DB_QUERY(db,
                     BUCKETS "WHERE ages_from <= ? AND thinned_by < ?"
                             " AND NOT " HAS_UNSENT_PARTS " ORDER BY ages_from, time",
                     DB_INT(now - thinning->age_s), DB_INT(thinning->factor));
        for (struct bucket bucket;
             aging->spent_rows < STEP_ROWS && next_bucket(db, row, &bucket);) {
            if (awaits_forwarding(db, &bucket))
                break;
            if (awaits_rollup(&bucket, policy, now))
                continue;
            thin_bucket(aging, &bucket, thinning->factor);
            aging->spent_rows += BLOCK_COST_IN_ROWS;
        }
        sqlite3_reset(row);
    }
    return aging->spent_rows > 0;
}

static void count_unsent(struct aging *aging, uint64_t samples, struct aging_dropped *dropped)
{
    if (samples == 0 || !forwarding_has_begun(aging->db))
        return;
    DB_RUN(aging->db, "UPDATE _forwarding SET dropped = CAST(dropped + ? AS INTEGER)",
           DB_INT(samples));
    dropped->unsent_samples += samples;
}

/* Deletes a time bucket's blocks until STEP_ROWS is spent. Returns whether the bucket is gone. */
static bool drop_bucket(struct aging *aging, const struct bucket *bucket,
                        struct aging_dropped *dropped)
{
    struct block_table *table = &aging->writer->blocks;
    count_unsent(aging, block_table_delete_unsent(table, bucket->id), dropped);
    for (struct block_key key = {bucket->id}; next_key(aging->db, &key);) {
        if (aging->spent_rows >= STEP_ROWS || !read_block(aging, key))
            return false;
        uint64_t samples = 0;
        ARRAY_EACH (row, aging->block.rows)
            samples += row->count;
        dropped->samples += samples;
        count_unsent(aging, aging->block.is_sent ? 0 : samples, dropped);
        if (bucket->id == aging->leaves_chunks_of)
            aging->block.chunks = 0;
        block_table_delete(table, &aging->block);
    }
    DB_RUN(aging->db, "DELETE FROM _buckets WHERE id = ?", DB_INT(bucket->id));
    span_table_expire(aging->db, bucket);
    if (bucket->imported_at == 0)
        claims_expire(aging->db, (bucket->time + bucket->duration_s) * 1000);
    aging->spent_rows++;
    return true;
}

bool aging_expire(struct aging *aging, int64_t cutoff, struct aging_dropped *dropped)
{
    start_call(aging);
    while (aging->spent_rows < STEP_ROWS) {
        struct bucket bucket;
        sqlite3_stmt *query =
            DB_QUERY(aging->db, BUCKETS "WHERE ages_from <= ?" OLDEST_FIRST, DB_INT(cutoff));
        if (!read_bucket(aging->db, query, &bucket) || awaits_forwarding(aging->db, &bucket))
            break;
        dropped->buckets += drop_bucket(aging, &bucket, dropped);
        if (aging->expires_singly)
            break;
    }
    return aging->spent_rows > 0;
}

bool aging_evict(struct aging *aging, uint64_t bytes, struct aging_dropped *dropped)
{
    start_call(aging);
    aging->is_evicting = false;
    /* Samples that each have long names of their own take more. */
    uint64_t row_bytes = (uint64_t)DB_RUN(
        aging->db,
        "SELECT max(?, 2 * (page_count - freelist_count) * page_size / (1 + (SELECT total(count)"
        " FROM _events))) FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
        DB_INT(MAX_ROW_BYTES));
    while (aging->spent_rows < MIN(STEP_ROWS, bytes / MAX(row_bytes, 1) + 1)) {
        struct bucket bucket;
        sqlite3_stmt *query =
            DB_QUERY(aging->db,
                     BUCKETS "WHERE EXISTS (SELECT 1 FROM _buckets LIMIT 1 OFFSET 1)" OLDEST_FIRST);
        if (!read_bucket(aging->db, query, &bucket))
            break;
        aging->is_evicting = !drop_bucket(aging, &bucket, dropped);
        dropped->buckets += !aging->is_evicting;
    }
    aging->writer->awaits_summary |= aging->spent_rows > 0;
    return aging->spent_rows > 0;
}

bool aging_forget_hosts(struct aging *aging, int64_t cutoff)
{
    int64_t id = DB_RUN(aging->db,
                        "SELECT id FROM _hosts h WHERE last_seen < ?"
                        " AND NOT EXISTS (SELECT 1 FROM _workloads WHERE host_id = h.id)"
                        " AND NOT EXISTS (SELECT 1 FROM _buckets b CROSS JOIN _blocks k"
                        "  ON k.bucket_id = b.id AND k.host_id = h.id) LIMIT 1",
                        DB_INT(cutoff));
    if (id) {
        DB_RUN(aging->db, "DELETE FROM _hosts WHERE id = ?", DB_INT(id));
        dimensions_forget(&aging->writer->dimensions);
    }
    return id != 0;
}
