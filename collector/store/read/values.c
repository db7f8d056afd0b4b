#include "collector/store/read/values.h"

#include "collector/store/read/snapshot.h"
#include "collector/store/sqlite/block.h"

/* Each query reads the tables through the names h, e, s and w. The first of a pair gives those all
 * rows, and the second only the rows for the ids in a JSON array. */
#define IN_RANGE "id IN (SELECT value FROM json_each(?1))"
#define QUERIES(sql)                                                                         \
    {                                                                                        \
        "WITH h AS (SELECT * FROM _hosts), e AS (SELECT * FROM _events),"                    \
        " s AS (SELECT * FROM _series), w AS (SELECT * FROM _workloads) " sql " ORDER BY 1", \
            "WITH h AS (SELECT * FROM _hosts WHERE " IN_RANGE "),"                           \
            " e AS (SELECT * FROM _events WHERE " IN_RANGE "),"                              \
            " s AS (SELECT * FROM _series WHERE " IN_RANGE "),"                              \
            " w AS (SELECT * FROM _workloads WHERE id IN (SELECT workload_id FROM s)) " sql  \
            " ORDER BY 1"                                                                    \
    }

static const char *const queries[VALUES_KIND_COUNT][2] = {
    [FIELD_HOST] = QUERIES("SELECT name FROM h"),
    [FIELD_SERVICE] = QUERIES("SELECT DISTINCT service FROM w"),
    [FIELD_CONTAINER] = QUERIES("SELECT DISTINCT container FROM w"),
    [FIELD_COMM] = QUERIES("SELECT DISTINCT comm FROM w"),
    [FIELD_THREAD] = QUERIES("SELECT DISTINCT thread FROM s"),
    [FIELD_PID] = QUERIES("SELECT DISTINCT pid FROM s WHERE pid >= 0"),
    [FIELD_STATE] = QUERIES("SELECT DISTINCT state FROM s"),
    [VALUES_OF_EVENTS] = QUERIES("SELECT name FROM e"),
    [VALUES_OF_LABELS] = QUERIES("SELECT DISTINCT key || '=' || value"
                                 " FROM (SELECT DISTINCT labels FROM w), json_each(labels)"),
};

static void add_id(struct map *seen, struct buffer *json, uint64_t id)
{
    if ((*map_slot(seen, MAP_KEY(0, id)))++ > 0)
        return;
    buffer_append_byte(json, ',');
    buffer_append_decimal(json, id);
}

/* Writes a JSON array of the ids of the hosts, events or series that have blocks in the range. */
static void list_ids(struct db *db, unsigned kind, const struct filter *range, struct buffer *json)
{
    SCOPED(map) seen = {0};
    buffer_append_string(json, "[0");
    sqlite3_stmt *bucket = DB_QUERY(db, "SELECT id, time, duration FROM _buckets");
    while (db_step(db, bucket)) {
        if (!filter_accepts_interval(range, db_int(bucket, 1), db_int(bucket, 2)))
            continue;
        sqlite3_stmt *block =
            DB_QUERY(db, "SELECT host_id, event_id, series FROM _blocks WHERE bucket_id = ?",
                     DB_INT(db_int(bucket, 0)));
        while (db_step(db, block)) {
            struct cursor series = db_blob(block, 2);
            if (kind == FIELD_HOST || kind == VALUES_OF_EVENTS)
                add_id(&seen, json, db_uint(block, kind == FIELD_HOST ? 0 : 1));
            else
                for (uint64_t id = 0; block_next_series(&series, &id);)
                    add_id(&seen, json, id);
        }
    }
    buffer_append_byte(json, ']');
}

void sqlite_list_values(struct db *db, unsigned kind, const struct filter *range,
                        struct names *values)
{
    SCOPED_BUFFER ids = {0};
    bool has_range = range && filter_narrows_time(range);
    if (has_range)
        list_ids(db, kind, range, &ids);
    sqlite3_stmt *row =
        db_query(db, queries[kind][has_range], &DB_TEXT(buffer_string(&ids)), has_range);
    while (db_step(db, row))
        names_intern(values, db_text(row, 0));
}

void sqlite_visit_spans(struct db *db, const struct span_request *request)
{
    SCOPED(late_times) late = late_times_find(db, request->snapshot, request->range);
    sqlite3_stmt *row = DB_QUERY(
        db,
        "SELECT (SELECT name FROM _hosts WHERE id = host_id), labels, is_of_process, start_ms,"
        " end_ms, host_id, event_id FROM _spans"
        " WHERE event_id IN (SELECT id FROM _events WHERE ?1 IN ('', name))"
        " AND is_of_process <= ?2 AND end_ms > ?3 AND start_ms < ?4 AND labels != ''",
        DB_TEXT(request->event ?: ""), DB_INT(request->includes_processes),
        DB_INT(request->range.start_ms), DB_INT(request->range.end_ms));
    while (db_step(db, row)) {
        struct span span = {
            db_text(row, 0), db_text(row, 1), db_int(row, 2), {db_int(row, 3), db_int(row, 4)}};
        late_times_visit_rest(&late, db_int(row, 5), db_int(row, 6), span, request->visit,
                              request->context);
    }
}
