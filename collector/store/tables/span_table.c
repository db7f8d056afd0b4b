#include "collector/store/tables/span_table.h"

/* The columns of _spans that its rows must agree in to be merged. */
struct span_key {
    int64_t event_id, host_id;
    int64_t owner; /* 0 for an agent's labels. */
    bool is_imported;
    const char *labels;
};

#define HAS_KEY                                                                                   \
    "(event_id, is_of_process, host_id, owner, is_imported, labels) = (?1, ?3 != 0, ?2, ?3, ?4, " \
    "?5)"

/* Adds an interval, and merges it with the spans of the same key that reach into `neighbours`. */
static void merge(struct db *db, const struct span_key *key, struct interval span,
                  struct interval neighbours)
{
    struct db_value values[] = {DB_INT(key->event_id),    DB_INT(key->host_id),
                                DB_INT(key->owner),       DB_INT(key->is_imported),
                                DB_TEXT(key->labels),     DB_INT(neighbours.start_ms),
                                DB_INT(neighbours.end_ms)};
    /* Each row is deleted by its key, because RETURNING would make a temporary table. */
    for (struct interval found;
         DB_FETCH(db,
                  db_query(db,
                           "SELECT start_ms, end_ms FROM _spans WHERE " HAS_KEY
                           " AND end_ms >= ?6 AND start_ms <= ?7 LIMIT 1",
                           values, 7),
                  &found.start_ms, &found.end_ms);) {
        span =
            (struct interval){MIN(span.start_ms, found.start_ms), MAX(span.end_ms, found.end_ms)};
        values[5] = DB_INT(found.end_ms);
        db_finish(db,
                  db_query(db, "DELETE FROM _spans WHERE " HAS_KEY " AND end_ms = ?6", values, 6));
        if (!db_changed(db))
            break;
    }
    values[5] = DB_INT(span.start_ms);
    values[6] = DB_INT(span.end_ms);
    db_finish(db, db_query(db,
                           "REPLACE INTO _spans VALUES (?1, ?3 != 0, ?2, ?3, ?7, ?4, ?5, ?6,"
                           " (SELECT last_chunk + 1 FROM _store))",
                           values, 7));
}

bool span_table_add(struct db *db, int64_t host_id, int64_t event_id,
                    const struct sample_batch *batch, size_t event, struct intervals *known)
{
    struct interval covered = sample_batch_interval(batch);
    if (interval_length(covered) == 0)
        return false;
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT start_ms, end_ms, is_imported FROM _spans"
                                 " WHERE (event_id, is_of_process, host_id, owner) = (?, 0, ?, 0) "
                                 "AND end_ms > ? AND start_ms < ?",
                                 DB_INT(event_id), DB_INT(host_id), DB_INT(covered.start_ms),
                                 DB_INT(covered.end_ms));
    bool meets_other_origin = false;
    while (db_step(db, row)) {
        meets_other_origin |= db_int(row, 2) != batch->imported;
        if (!batch->imported && !db_int(row, 2))
            intervals_add(known, (struct interval){db_int(row, 0), db_int(row, 1)});
    }
    struct span_key key = {event_id, host_id, 0, batch->imported, batch->labels ?: "{}"};
    SCOPED(intervals) own = {0};
    intervals_add_except(&own, covered,
                         batch->yielded_times ? &batch->yielded_times[event]
                                              : &(struct intervals){0});
    ARRAY_EACH (span, own.list)
        merge(db, &key, *span, *span);
    return meets_other_origin;
}

void span_table_add_processes(struct db *db, int64_t host_id, const int64_t *event_ids,
                              const struct sample_batch *batch, const struct wire_uuid *run)
{
    /* For each process, a hash of the run and its labels, or 0 if they are the agent's. */
    AUTO_FREE uint32_t *owners = NULL;
    uint64_t run_hash = map_key_of_bytes(run->bytes, sizeof run->bytes).low;
    ARRAY_EACH (process, batch->processes) {
        if (process->labels == batch->labels || strcmp(process->labels, batch->labels ?: "{}") == 0)
            continue;
        owners = owners ?: NEW_ARRAY(uint32_t, batch->processes.count);
        uint64_t hash = map_key_of_string(process->labels).low ^ run_hash;
        owners[process - batch->processes.items] = (uint32_t)(hash >> 33) | 1;
    }
    if (!owners)
        return;

    AUTO_FREE ARRAY(struct seen_labels {
        struct span_key key;
        uint32_t first_second, last_second;
    }) seen = {0};
    ARRAY_RESERVE(seen, 1);
    SCOPED(map) numbers = {0};
    ARRAY_EACH (sample, batch->samples) {
        uint32_t process = batch->threads.items[sample->thread].process;
        if (!owners[process])
            continue;
        uint64_t *number = map_slot(&numbers, MAP_KEY(owners[process], sample->event));
        if (!*number) {
            struct span_key key = {event_ids[sample->event], host_id, owners[process],
                                   batch->imported, batch->processes.items[process].labels};
            ARRAY_PUSH(seen, (struct seen_labels){key, sample->second, sample->second});
            *number = seen.count;
        }
        struct seen_labels *labels = &seen.items[*number - 1];
        labels->first_second = MIN(labels->first_second, sample->second);
        labels->last_second = MAX(labels->last_second, sample->second);
    }
    ARRAY_EACH (labels, seen) {
        struct interval span = {sample_batch_second(batch, labels->first_second).start_ms,
                                sample_batch_second(batch, labels->last_second).end_ms};
        if (interval_length(span) > 0)
            merge(db, &labels->key, span, (struct interval){INT64_MIN, INT64_MAX});
    }
}

void span_table_complete(struct db *db)
{
    DB_RUN(db,
           "DELETE FROM _spans WHERE labels = '' OR NOT json_valid(labels)"
           " OR start_ms NOT BETWEEN -1 << 59 AND end_ms OR end_ms NOT BETWEEN start_ms AND 1 << 59"
           " OR host_id NOT IN (SELECT id FROM _hosts)");
    sqlite3_stmt *row = DB_QUERY(
        db, "SELECT event_id, host_id, imported_at > 0, time * 1000 + first_ms, watched_ms"
            " FROM _buckets b CROSS JOIN _blocks k ON bucket_id = b.id"
            " WHERE watched_ms > 0 AND first_ms BETWEEN 0 AND duration * 1000 - watched_ms"
            " AND NOT EXISTS (SELECT 1 FROM _spans s WHERE labels != ''"
            "  AND (s.event_id, is_of_process, s.host_id, owner) = (k.event_id, 0, k.host_id, 0)"
            "  AND s.end_ms > time * 1000 + first_ms AND start_ms <= time * 1000 + first_ms)");
    while (db_step(db, row)) {
        struct interval span = {db_int(row, 3), db_int(row, 3) + db_int(row, 4)};
        merge(db, &(struct span_key){db_int(row, 0), db_int(row, 1), 0, db_int(row, 2), ""}, span,
              span);
    }
}

void span_table_expire(struct db *db, const struct bucket *deleted)
{
    DB_RUN(
        db,
        "DELETE FROM _spans WHERE end_ms <= ? AND is_imported = ? AND NOT EXISTS (SELECT 1"
        " FROM _buckets WHERE time <= (end_ms - 1) / 1000 AND (time + duration) * 1000 > start_ms"
        " AND (imported_at > 0) = is_imported)",
        DB_INT((deleted->time + deleted->duration_s) * 1000), DB_INT(deleted->imported_at > 0));
}
