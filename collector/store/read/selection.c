/* The store splits a sample's properties over three tables: a host has workloads (service,
 * container, command and labels), and a workload has series (thread, pid and state). The filter is
 * applied at each level in turn, so that nothing below a rejected host or workload is read. */
#include "collector/store/read/selection.h"

#include <jansson.h>

/* In both queries, the index of a field's column is the number of the field in enum field. */
#define WORKLOADS_SQL                                                                  \
    "SELECT h.name, w.service, w.container, w.comm, w.labels, w.id FROM _workloads w " \
    "JOIN _hosts h ON h.id = w.host_id WHERE w.host_id = ?"
#define SERIES_SQL                                                              \
    "SELECT id, NULL, NULL, NULL, thread, nullif(pid, -1), state FROM _series " \
    "WHERE workload_id = ?"

enum {
    WORKLOAD_LABELS_COLUMN = FIELD_COMM + 1,
    WORKLOAD_ID_COLUMN,
    SERIES_ID_COLUMN = 0,
};

static bool accepts_fields(const struct filter *filter, sqlite3_stmt *row, enum field first,
                           enum field last)
{
    for (enum field field = first; field <= last; field++)
        if (filter->values[field].count > 0 &&
            !filter_accepts(filter, field, db_text(row, (int)field)))
            return false;
    return true;
}

static uint32_t group_by_label(struct builder *builder, const char *labels_json)
{
    json_auto_t *labels = json_loads(labels_json, 0, NULL);
    const char *value = json_string_value(json_object_get(labels, builder->request->group_by));
    return builder_group(builder, value ? value : "");
}

/* group_field is FIELD_COUNT if the request groups by a label, or not at all. */
static void select_in_workload(struct selection *selection, enum field group_field, int64_t host_id,
                               sqlite3_stmt *workload)
{
    struct builder *builder = &selection->load->builder;
    uint32_t group = 0;
    if (group_field <= FIELD_COMM)
        group = builder_group(builder, db_text(workload, (int)group_field));
    else if (group_field == FIELD_COUNT && builder->request->group_by)
        group = group_by_label(builder, db_text(workload, WORKLOAD_LABELS_COLUMN));

    bool has_selected_series = false;
    sqlite3_stmt *series = DB_QUERY(selection->db, SERIES_SQL,
                                    DB_INT(sqlite3_column_int64(workload, WORKLOAD_ID_COLUMN)));
    while (db_step(selection->db, series)) {
        if (!accepts_fields(builder->request->filter, series, FIELD_THREAD, FIELD_STATE))
            continue;
        if (group_field >= FIELD_THREAD && group_field <= FIELD_STATE)
            group = builder_group(builder, db_text(series, (int)group_field));
        uint32_t *slot = id_array_touch(&selection->series,
                                        (uint64_t)sqlite3_column_int64(series, SERIES_ID_COLUMN));
        if (slot)
            *slot = group + 1;
        has_selected_series = true;
    }
    if (has_selected_series)
        map_put(&selection->hosts, MAP_KEY(0, host_id), group + 1);
}

static void select_in_host(struct selection *selection, int64_t host_id)
{
    const struct profile_request *request = selection->load->builder.request;
    enum field group_field = request->group_by ? field_by_name(request->group_by) : FIELD_COUNT;
    sqlite3_stmt *workload = DB_QUERY(selection->db, WORKLOADS_SQL, DB_INT(host_id));
    while (db_step(selection->db, workload))
        if (accepts_fields(request->filter, workload, FIELD_SERVICE, FIELD_COMM) &&
            filter_accepts_labels(request->filter, db_text(workload, WORKLOAD_LABELS_COLUMN)))
            select_in_workload(selection, group_field, host_id, workload);
}

static void select_series(struct selection *selection)
{
    struct db *db = selection->db;
    selection->series = id_array_make(DB_RUN(db, "SELECT max(id) FROM _series"), sizeof(uint32_t));
    sqlite3_stmt *host = DB_QUERY(db, "SELECT name, id FROM _hosts");
    size_t host_count = 0;
    for (; db_step(db, host); host_count++)
        if (filter_accepts(selection->load->builder.request->filter, FIELD_HOST, db_text(host, 0)))
            select_in_host(selection, sqlite3_column_int64(host, 1));
    selection->has_few_hosts = selection->hosts.count * 2 <= host_count;
}

/* A pair of queries that read one column and the host id from a table that is keyed by bucket, host
 * and event. */
struct bucket_sql {
    const char *all_hosts, *one_host;
};

#define BUCKET_SQL(column, table) \
    "SELECT " column ", host_id FROM " table " WHERE bucket_id = ? AND event_id = ?"

static const struct bucket_sql coverage_sql = {
    BUCKET_SQL("watched_ms", "_coverage"),
    BUCKET_SQL("watched_ms", "_coverage") " AND host_id = ?",
};
static const struct bucket_sql blocks_sql = {
    BUCKET_SQL("entries", "_blocks"),
    BUCKET_SQL("entries", "_blocks") " AND host_id = ?",
};

/* Iterates over the rows that such a table has for one bucket, and for the selected event and
 * hosts. */
struct bucket_rows {
    const struct selection *selection;
    const struct bucket_sql *sql;
    int64_t bucket_id;
    sqlite3_stmt *row;
    struct map_entry *host; /* The host that is being read, if the selection has few hosts. */
};

static struct bucket_rows bucket_rows_start(const struct selection *selection,
                                            const struct bucket_sql *sql, int64_t bucket_id)
{
    struct bucket_rows rows = {selection, sql, bucket_id};
    if (!selection->has_few_hosts)
        rows.row =
            DB_QUERY(selection->db, sql->all_hosts, DB_INT(bucket_id), DB_INT(selection->event_id));
    return rows;
}

static bool bucket_rows_next(struct bucket_rows *rows)
{
    const struct selection *selection = rows->selection;
    for (;;) {
        while (rows->row && db_step(selection->db, rows->row))
            if (selection->has_all_series ||
                map_get(&selection->hosts, MAP_KEY(0, sqlite3_column_int64(rows->row, 1))))
                return true;
        rows->host = selection->has_few_hosts ? map_next(&selection->hosts, rows->host) : NULL;
        if (!rows->host)
            return false;
        rows->row = DB_QUERY(selection->db, rows->sql->one_host, DB_INT(rows->bucket_id),
                             DB_INT(selection->event_id), DB_INT(rows->host->key.low));
    }
}

static void select_buckets(struct selection *selection)
{
    const struct filter *filter = selection->load->builder.request->filter;
    sqlite3_stmt *row =
        DB_QUERY(selection->db, "SELECT id, time, duration FROM _buckets ORDER BY time");
    while (db_step(selection->db, row)) {
        struct selected_bucket bucket = {
            .id = sqlite3_column_int64(row, 0),
            .time = sqlite3_column_int64(row, 1),
            .duration = sqlite3_column_int64(row, 2),
            .watched_ms = -1,
            .weight = -1,
        };
        if (!filter_accepts_interval(filter, bucket.time, bucket.duration))
            continue;
        /* The search for the longest time can stop at a host that covers the whole bucket. */
        struct bucket_rows coverage = bucket_rows_start(selection, &coverage_sql, bucket.id);
        while (bucket.watched_ms < bucket.duration * 1000 && bucket_rows_next(&coverage))
            bucket.watched_ms = MAX(bucket.watched_ms, sqlite3_column_int64(coverage.row, 0));
        if (bucket.watched_ms >= 0)
            ARRAY_PUSH(selection->load->buckets, bucket);
    }
}

void selection_init(struct selection *selection, struct db *db, struct profile_load *load)
{
    const struct profile_request *request = load->builder.request;
    *selection = (struct selection){
        .db = db,
        .load = load,
        .event_id = DB_RUN(db, "SELECT id FROM _events WHERE name = ?",
                           DB_TEXT(load->builder.profile->event)),
        .has_all_series = !request->group_by && !filter_narrows_series(request->filter),
    };
    if (selection->event_id == 0)
        return;
    if (!selection->has_all_series)
        select_series(selection);
    select_buckets(selection);
}

void selection_deinit(struct selection *selection)
{
    id_array_deinit(&selection->series);
    map_deinit(&selection->hosts);
}

static void scan_block(struct selection *selection, struct selected_bucket *bucket,
                       struct cursor block, selection_visitor *visit, void *context)
{
    static const uint32_t only_group = 1; /* Group 0, plus one as in selection->series. */
    const struct builder *builder = &selection->load->builder;
    /* A profile is never grouped both by time and by series, so one of the two group numbers that
     * are added below is always 0. */
    uint32_t time_group =
        builder->request->time_steps ? profile_group_at(builder->profile, bucket->time) : 0;
    struct block_group entries;
    while (block.left > 0 && block_next_group(&block, &entries)) {
        const uint32_t *group = selection->has_all_series
                                    ? &only_group
                                    : id_array_find(&selection->series, entries.series_id);
        if (group && *group)
            bucket->weight += visit(context, time_group + (*group - 1), &entries);
        else
            bucket->is_shared = true;
    }
    if (block.failed)
        db_fail_damaged(selection->db, "a block of samples is cut short");
}

void selection_scan(struct selection *selection, selection_visitor *visit, void *context)
{
    ARRAY_EACH (bucket, selection->load->buckets) {
        bucket->weight = 0;
        struct bucket_rows blocks = bucket_rows_start(selection, &blocks_sql, bucket->id);
        while (bucket_rows_next(&blocks))
            scan_block(selection, bucket, db_blob(blocks.row, 0), visit, context);
    }
}

void selection_read_host_times(struct selection *selection)
{
    ARRAY_EACH (bucket, selection->load->buckets) {
        struct bucket_rows coverage = bucket_rows_start(selection, &coverage_sql, bucket->id);
        while (bucket_rows_next(&coverage)) {
            int64_t host_id = sqlite3_column_int64(coverage.row, 1);
            uint32_t group = (uint32_t)map_get(&selection->hosts, MAP_KEY(0, host_id)) - 1;
            profile_load_add_host_time(selection->load, group, bucket->time, bucket->duration,
                                       sqlite3_column_int64(coverage.row, 0));
        }
    }
}
