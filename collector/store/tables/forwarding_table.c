#include "collector/store/tables/forwarding_table.h"

/* Selects the buckets that have coverage for host ?1 and event ?2, and whose ages_from is ?3 or
 * later. The unary plus stops SQLite from using the index on ages_from, so that it searches by
 * time. */
#define COVERED_BUCKETS                                                                        \
    " FROM _buckets b CROSS JOIN _coverage ON (bucket_id, host_id, event_id) = (b.id, ?1, ?2)" \
    " WHERE +ages_from >= ?3"

/* Marks everything in the store as not yet forwarded. */
static void mark_all_unsent(struct db *db)
{
    DB_RUN(db, "UPDATE _forwarding SET has_begun = 1, sent_block = 0, attempt = 0");
    DB_RUN(db, "UPDATE _blocks SET is_sent = 0 WHERE is_sent");
    /* No names are sent on their own. Each location goes out with the first stack that uses it,
     * with the names that it has at that time. */
    DB_RUN(db, "UPDATE _binaries SET sent_location = named_location");
    DB_RUN(db, "DELETE FROM _outbox");
    DB_RUN(db, "INSERT INTO _outbox SELECT NULL, 0, b.ages_from, b.time, b.duration, c.host_id,"
               " c.event_id, c.hz, c.watched_ms, c.first_ms, c.end_ms, c.sampled, NULL"
               " FROM _coverage c JOIN _buckets b ON b.id = c.bucket_id");
    DB_RUN(db, "INSERT INTO _outbox SELECT NULL, 0, b.ages_from, b.time, b.duration, l.host_id,"
               " l.event_id, 0, 0, 0, 0, l.count, l.reason"
               " FROM _losses l JOIN _buckets b ON b.id = l.bucket_id");
}

static void finish_attempt(struct db *db, const struct forwarding_update *update)
{
    DB_RUN(db, "UPDATE _forwarding SET sent_block = ?, attempt = 0, last_error = NULL",
           DB_INT(update->last_block));
    DB_RUN(db, "DELETE FROM _outbox WHERE id <= ?", DB_INT(update->last_coverage));
    ARRAY_EACH (names, update->names)
        DB_RUN(db, "UPDATE _binaries SET sent_location = ? WHERE id = ? AND generation = ?",
               DB_INT(names->last_location), DB_INT(names->binary_row), DB_INT(names->generation));
}

void forwarding_apply(struct db *db, const struct forwarding_update *update)
{
    switch (update->kind) {
    case FORWARDING_OFF:
    case FORWARDING_ON:
        DB_RUN(db, "UPDATE _forwarding SET is_on = ?1, last_error = NULL WHERE is_on OR ?1",
               DB_INT(update->kind == FORWARDING_ON));
        if (update->kind == FORWARDING_ON && !forwarding_has_begun(db))
            mark_all_unsent(db);
        break;
    case FORWARDING_RESET:
        mark_all_unsent(db);
        break;
    case FORWARDING_ATTEMPT:
        DB_RUN(db, "UPDATE _forwarding SET attempt = ?", DB_INT(update->attempt));
        break;
    case FORWARDING_DONE:
        finish_attempt(db, update);
        break;
    case FORWARDING_FAILED:
        DB_RUN(db, "UPDATE _forwarding SET last_error = ?", DB_TEXT(update->error));
        break;
    }
}

bool forwarding_has_begun(struct db *db)
{
    return DB_RUN(db, "SELECT has_begun FROM _forwarding");
}

void forwarding_follow_rollup(struct db *db, int64_t host_id, int64_t event_id,
                              struct bucket *bucket)
{
    const struct db_value values[] = {DB_INT(host_id), DB_INT(event_id), DB_INT(bucket->ages_from),
                                      DB_INT(bucket->time), DB_INT(bucket->duration_s)};
    if (db_finish(db, db_query(db, "SELECT 1" COVERED_BUCKETS " AND time = ?4 AND duration = ?5",
                               values, COUNT_OF(values))))
        return;
    sqlite3_stmt *query = db_query(db,
                                   "SELECT time, duration, ages_from" COVERED_BUCKETS
                                   " AND time <= ?4 AND time + duration > ?4 AND duration > ?5"
                                   " ORDER BY time DESC LIMIT 1",
                                   values, COUNT_OF(values));
    while (db_step(db, query))
        *bucket = (struct bucket){.time = sqlite3_column_int64(query, 0),
                                  .duration_s = sqlite3_column_int64(query, 1),
                                  .ages_from = sqlite3_column_int64(query, 2)};
}

bool forwarding_holds(struct db *db, int64_t bucket_id, int64_t ages_from)
{
    return DB_RUN(db,
                  "SELECT 1 FROM _forwarding WHERE is_on AND"
                  " (EXISTS (SELECT 1 FROM _outbox WHERE ages_from <= ?) OR EXISTS (SELECT 1"
                  "  FROM _blocks WHERE bucket_id = ? AND id > sent_block AND NOT is_sent))",
                  DB_INT(ages_from), DB_INT(bucket_id));
}

/* The time is compared as well, because all the buckets of an imported recording have the same
 * ages_from. */
void forwarding_drop_coverage(struct db *db, const struct bucket *bucket)
{
    DB_RUN(db, "DELETE FROM _outbox WHERE ages_from <= ? AND time >= ? AND time < ?",
           DB_INT(bucket->ages_from), DB_INT(bucket->time),
           DB_INT(bucket->time + bucket->duration_s));
}

void forwarding_drop_samples(struct db *db, uint64_t count)
{
    DB_RUN(db, "UPDATE _forwarding SET dropped = CAST(dropped + ? AS INTEGER)", DB_INT(count));
}
