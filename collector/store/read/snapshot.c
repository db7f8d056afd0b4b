/* Block ids only grow, and a block that changes is written again under a new id. A snapshot is
 * therefore the blocks up to an id, in the buckets before `until`. It is intact as long as there
 * are as many of them as there were, whatever has been added since, and for whatever time.
 *
 * Rollups and expiry remove old blocks every few minutes. That does not affect a report on the last
 * hour, so a snapshot that has lost blocks still serves the ranges that none of them can be in. */
#include "collector/store/read/snapshot.h"

static int64_t count_blocks(struct db *db, const struct snapshot *snapshot)
{
    return DB_RUN(db, "SELECT count(*) FROM _blocks") -
           DB_RUN(db, "SELECT count(*) FROM (" SNAPSHOT_LEFT_OUT("k.id") ")",
                  DB_INT(snapshot->last_block), DB_INT(snapshot->until));
}

/* Hashes which files the binaries of the snapshot's locations have, and how far naming has come. */
static int64_t hash_names(struct db *db, const struct snapshot *snapshot)
{
    sqlite3_stmt *row = DB_QUERY(
        db,
        "SELECT id, generation, iif(origin NOT NULL AND EXISTS (SELECT 1 FROM _location_runs"
        "  WHERE binary_id = b.id AND last_id > b.named_location"
        "  AND max(first_id, b.named_location + 1) <= ?1), named_location, -1)"
        " FROM _binaries b WHERE generation > 0 AND ?1 >= (SELECT first_id FROM _location_runs"
        "  WHERE binary_id = b.id ORDER BY last_id LIMIT 1)",
        DB_INT(snapshot->last_location));
    uint64_t sum = 0;
    while (db_step(db, row)) {
        int64_t state[] = {db_int(row, 0), db_int(row, 1), db_int(row, 2)};
        sum += map_key_of_bytes(state, sizeof state).low;
    }
    return (int64_t)(sum >> 1);
}

/* Returns the start of the first bucket that an agent has filled in part and will add to, or 0. An
 * agent that has sent only one batch is not waited for, so that its samples show at once. */
static int64_t find_open_bucket(struct db *db, int64_t now)
{
    return DB_RUN(db,
                  "SELECT min(b.time) FROM _runs r CROSS JOIN _buckets b"
                  " ON b.time >= ?1 AND b.time <= (r.end_ms - 1) / 1000"
                  " WHERE NOT r.is_finished AND NOT r.is_replaced AND r.last_seen >= ?1"
                  " AND r.end_ms < (b.time + b.duration) * 1000 AND b.imported_at = 0"
                  " AND EXISTS (SELECT 1 FROM _received WHERE run = r.run AND last > first)",
                  DB_INT(now - SNAPSHOT_MAX_LAG_S));
}

void sqlite_take_snapshot(struct db *db, struct snapshot *snapshot)
{
    int64_t open_time = find_open_bucket(db, snapshot->time);
    /* A store that has only open buckets shows those, rather than nothing. */
    bool ends_early = open_time && DB_RUN(db,
                                          "SELECT 1 FROM _buckets b CROSS JOIN _blocks ON bucket_id"
                                          " = b.id WHERE time < ? AND count > 0 LIMIT 1",
                                          DB_INT(open_time));
    snapshot->until = ends_early ? open_time : INT64_MAX;
    snapshot->last_block = DB_RUN(db, "SELECT last_chunk FROM _store");
    /* A busy store always has new locations that are about to be named. They come with the open
     * buckets, and must not spoil the snapshot. The summary is a few seconds behind them. */
    snapshot->last_location = DB_RUN(
        db, "SELECT iif(?, summarized_location, last_location) FROM _store", DB_INT(ends_early));
    snapshot->samples_check = count_blocks(db, snapshot);
    snapshot->names_check = hash_names(db, snapshot);
}

/* A block that is gone has either been replaced by a newer one that covers its time, or expired.
 * Buckets expire in order of ages_from, which is normally their end or later. */
static bool may_have_lost_blocks(struct db *db, const struct filter *filter)
{
    if (!filter->has_since ||
        !DB_RUN(db, "SELECT min(ages_from) <= ? FROM _buckets", DB_INT(filter->since)))
        return true;
    sqlite3_stmt *bucket = DB_QUERY(db,
                                    "SELECT time, duration FROM _buckets"
                                    " WHERE id IN (SELECT bucket_id FROM _blocks NOT INDEXED"
                                    " WHERE id > ?)",
                                    DB_INT(filter->snapshot->last_block));
    while (db_step(db, bucket))
        if (filter_accepts_interval(filter, db_int(bucket, 0), db_int(bucket, 1)))
            return true;
    return false;
}

bool sqlite_has_snapshot(struct db *db, const struct filter *filter)
{
    const struct snapshot *snapshot = filter->snapshot;
    if (hash_names(db, snapshot) != snapshot->names_check)
        return false;
    return count_blocks(db, snapshot) == snapshot->samples_check ||
           !may_have_lost_blocks(db, filter);
}

struct late_times late_times_find(struct db *db, const struct snapshot *snapshot,
                                  struct interval range)
{
    struct late_times late = {0};
    if (!snapshot || !snapshot->fixes_samples)
        return late;
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT host_id, event_id, time * 1000, (time + duration) * 1000"
                                 " FROM _blocks k NOT INDEXED CROSS JOIN _buckets b"
                                 " ON b.id = bucket_id WHERE k.id > ? AND time < ?",
                                 DB_INT(snapshot->last_block), DB_INT(snapshot->until));
    while (db_step(db, row)) {
        struct interval bucket = {db_int(row, 2), db_int(row, 3)};
        if (interval_length(interval_intersect(bucket, range)) == 0)
            continue;
        uint64_t *number = map_slot(&late.numbers, MAP_KEY(db_int(row, 0), db_int(row, 1)));
        if (!*number) {
            ARRAY_PUSH(late.sets, (struct intervals){0});
            *number = late.sets.count;
        }
        intervals_add(&late.sets.items[*number - 1], bucket);
    }
    return late;
}

void late_times_deinit(struct late_times *late)
{
    map_deinit(&late->numbers);
    ARRAY_EACH (set, late->sets)
        intervals_deinit(set);
    ARRAY_FREE(late->sets);
}

void late_times_visit_rest(struct late_times *late, int64_t host_id, int64_t event_id,
                           struct span span, void (*visit)(void *, const struct span *),
                           void *context)
{
    uint64_t number = map_get(&late->numbers, MAP_KEY(host_id, event_id));
    if (!number) {
        visit(context, &span);
        return;
    }
    SCOPED(intervals) rest = {0};
    intervals_add_except(&rest, span.interval, &late->sets.items[number - 1]);
    ARRAY_EACH (part, rest.list) {
        span.interval = *part;
        visit(context, &span);
    }
}
