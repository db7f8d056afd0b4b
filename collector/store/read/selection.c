#include "collector/store/read/selection.h"

#include <jansson.h>

/* Both queries give each field in the column of its number. */
#define WORKLOADS_SQL                                                                  \
    "SELECT h.name, w.service, w.container, w.comm, w.labels, w.id FROM _workloads w " \
    "JOIN _hosts h ON h.id = w.host_id WHERE w.host_id = ?1"
#define SERIES_SQL                                                                                \
    "SELECT id, NULL, NULL, NULL, thread, nullif(pid, -1), state FROM _series WHERE workload_id " \
    "= ?1"

enum {
    WORKLOAD_LABELS_COLUMN = FIELD_COMM + 1,
    WORKLOAD_ID_COLUMN,
    SERIES_ID_COLUMN = 0,
};

struct matcher {
    struct selection *selection;
    const struct filter *filter;
    const char *group_by;
    enum field group_field; /* FIELD_COUNT for a label, or for no grouping. */
    sqlite3_stmt *workloads, *series;
};

static bool accepts_fields(const struct filter *filter, sqlite3_stmt *row, enum field first,
                           enum field last)
{
    for (enum field field = first; field <= last; field++)
        if (filter->values[field].count > 0 &&
            !filter_accepts(filter, field, reader_text(row, (int)field)))
            return false;
    return true;
}

static uint32_t group_of_workload(const struct matcher *matcher)
{
    if (!matcher->group_by)
        return 0;
    if (matcher->group_field <= FIELD_COMM)
        return builder_group(matcher->selection->builder,
                             reader_text(matcher->workloads, (int)matcher->group_field));
    if (matcher->group_field != FIELD_COUNT) /* Each series has its own. */
        return 0;
    json_auto_t *labels =
        json_loads(reader_text(matcher->workloads, WORKLOAD_LABELS_COLUMN), 0, NULL);
    const char *value = json_string_value(json_object_get(labels, matcher->group_by));
    return builder_group(matcher->selection->builder, value ? value : "");
}

/* Selects among the series of the current workload. */
static void match_series(const struct matcher *matcher, int64_t host_id)
{
    sqlite3_stmt *series = matcher->series;
    bool groups_by_series = matcher->group_field > FIELD_COMM && matcher->group_field < FIELD_COUNT;
    uint32_t group = group_of_workload(matcher);
    bool found = false;
    READER_BIND(series, sqlite3_column_int64(matcher->workloads, WORKLOAD_ID_COLUMN));
    while (reader_next(matcher->selection->reader, series)) {
        if (!accepts_fields(matcher->filter, series, FIELD_THREAD, FIELD_STATE))
            continue;
        if (groups_by_series)
            group = builder_group(matcher->selection->builder,
                                  reader_text(series, (int)matcher->group_field));
        uint32_t *slot = id_array_touch(&matcher->selection->series,
                                        (uint64_t)sqlite3_column_int64(series, SERIES_ID_COLUMN));
        if (slot)
            *slot = group + 1;
        found = true;
    }
    if (found)
        map_put(&matcher->selection->hosts, MAP_KEY(0, host_id), group + 1);
}

static void match_host(const struct matcher *matcher, int64_t host_id)
{
    sqlite3_stmt *workloads = matcher->workloads;
    READER_BIND(workloads, host_id);
    while (reader_next(matcher->selection->reader, workloads))
        if (accepts_fields(matcher->filter, workloads, FIELD_SERVICE, FIELD_COMM) &&
            filter_accepts_labels(matcher->filter, reader_text(workloads, WORKLOAD_LABELS_COLUMN)))
            match_series(matcher, host_id);
}

static void select_series(struct selection *selection)
{
    struct reader *reader = selection->reader;
    const struct profile_request *request = selection->builder->request;
    selection->series =
        id_array_make(reader_integer(reader, "SELECT max(id) FROM _series", 0), sizeof(uint32_t));
    AUTO_ROWS hosts = reader_prepare(reader, "SELECT name, id FROM _hosts");
    AUTO_ROWS workloads = reader_prepare(reader, WORKLOADS_SQL);
    AUTO_ROWS series = reader_prepare(reader, SERIES_SQL);
    struct matcher matcher = {
        .selection = selection,
        .filter = request->filter,
        .group_by = request->group_by,
        .group_field = request->group_by ? field_by_name(request->group_by) : FIELD_COUNT,
        .workloads = workloads,
        .series = series,
    };
    size_t host_count = 0;
    for (; reader_next(reader, hosts); host_count++)
        if (filter_accepts(request->filter, FIELD_HOST, reader_text(hosts, 0)))
            match_host(&matcher, sqlite3_column_int64(hosts, 1));
    selection->has_few_hosts = selection->hosts.count * 2 <= host_count;
}

void selection_deinit(struct selection *selection)
{
    id_array_deinit(&selection->series);
    map_deinit(&selection->hosts);
    ARRAY_FREE(selection->buckets.list);
}

/* Steps through the rows that a table has for one bucket, one event and the selected hosts. */
struct bucket_rows {
    struct selection *selection;
    sqlite3_stmt *rows;
    int64_t bucket_id;
    struct map_entry *host;
    bool is_open;
};

static struct bucket_rows bucket_rows_make(struct selection *selection, const char *column,
                                           const char *table)
{
    AUTO_FREE char *sql =
        string_format("SELECT %s, host_id FROM %s WHERE bucket_id = ?1 AND event_id = ?2%s", column,
                      table, selection->has_few_hosts ? " AND host_id = ?3" : "");
    return (struct bucket_rows){selection, reader_prepare(selection->reader, sql)};
}

static void bucket_rows_deinit(struct bucket_rows *walk)
{
    sqlite3_finalize(walk->rows);
}

static void bucket_rows_start(struct bucket_rows *walk, int64_t bucket_id)
{
    walk->bucket_id = bucket_id;
    walk->host = NULL;
    walk->is_open = !walk->selection->has_few_hosts;
    READER_BIND(walk->rows, bucket_id, walk->selection->event_id);
}

static bool bucket_rows_next(struct bucket_rows *walk)
{
    struct selection *selection = walk->selection;
    for (;;) {
        while (walk->is_open && reader_next(selection->reader, walk->rows))
            if (selection->has_all_series ||
                map_get(&selection->hosts, MAP_KEY(0, sqlite3_column_int64(walk->rows, 1))))
                return true;
        walk->host = selection->has_few_hosts ? map_next(&selection->hosts, walk->host) : NULL;
        if (!walk->host)
            return false;
        READER_BIND(walk->rows, walk->bucket_id, walk->selection->event_id,
                    (int64_t)walk->host->key.low);
        walk->is_open = true;
    }
}

static void select_buckets(struct selection *selection)
{
    SCOPED(bucket_rows) coverage = bucket_rows_make(selection, "watched_ms", "_coverage");
    AUTO_ROWS rows =
        reader_prepare(selection->reader, "SELECT id, time, duration FROM _buckets ORDER BY time");
    while (reader_next(selection->reader, rows)) {
        struct selected_bucket bucket = {
            sqlite3_column_int64(rows, 0), sqlite3_column_int64(rows, 1),
            sqlite3_column_int64(rows, 2), .watched_ms = -1, .weight = -1};
        if (!filter_accepts_interval(selection->builder->request->filter, bucket.time,
                                     bucket.duration))
            continue;
        bucket_rows_start(&coverage, bucket.id);
        while (bucket.watched_ms < bucket.duration * 1000 && bucket_rows_next(&coverage))
            bucket.watched_ms = MAX(bucket.watched_ms, sqlite3_column_int64(coverage.rows, 0));
        if (bucket.watched_ms >= 0)
            ARRAY_PUSH(selection->buckets.list, bucket);
    }
}

void selection_init(struct selection *selection, struct reader *reader, struct builder *builder)
{
    const struct profile_request *request = builder->request;
    *selection = (struct selection){reader, builder};
    AUTO_ROWS event = reader_prepare(reader, "SELECT id FROM _events WHERE name = ?1");
    if (event)
        sqlite3_bind_text(event, 1, builder->profile->event, -1, SQLITE_STATIC);
    if (!reader_next(reader, event))
        return;
    selection->event_id = sqlite3_column_int64(event, 0);
    selection->has_all_series = !request->group_by && !filter_narrows_series(request->filter);
    if (!selection->has_all_series)
        select_series(selection);
    select_buckets(selection);
    if (request->time_steps)
        times_plan_steps(builder->profile, request, &selection->buckets);
    else if (!request->group_by)
        builder_group(builder, "");
}

static void scan_block(struct selection *selection, struct selected_bucket *bucket,
                       struct cursor block, selection_visitor *visit, void *context)
{
    static const uint32_t only_group = 1;
    const struct builder *builder = selection->builder;
    uint32_t step =
        builder->request->time_steps ? times_step_at(builder->profile, bucket->time) : 0;
    struct block_group entries;
    while (block.left > 0 && block_next_group(&block, &entries)) {
        const uint32_t *group = selection->has_all_series
                                    ? &only_group
                                    : id_array_find(&selection->series, entries.series_id);
        if (group && *group)
            bucket->weight += visit(context, step + *group - 1, &entries);
        else
            bucket->is_shared = true;
    }
    if (block.failed)
        reader_fail_damaged(selection->reader, "a block of samples is cut short");
}

void selection_scan(struct selection *selection, selection_visitor *visit, void *context)
{
    SCOPED(bucket_rows) blocks = bucket_rows_make(selection, "entries", "_blocks");
    ARRAY_EACH (bucket, selection->buckets.list) {
        bucket->weight = 0;
        for (bucket_rows_start(&blocks, bucket->id); bucket_rows_next(&blocks);) {
            const void *bytes = sqlite3_column_blob(blocks.rows, 0);
            size_t size = (size_t)sqlite3_column_bytes(blocks.rows, 0);
            scan_block(selection, bucket, cursor_over(bytes, size), visit, context);
        }
    }
}

static void add_times_of_hosts(struct selection *selection)
{
    struct profile *profile = selection->builder->profile;
    AUTO_FREE struct watch *watches = NEW_ARRAY(struct watch, profile->groups.count);
    SCOPED(bucket_rows) coverage = bucket_rows_make(selection, "watched_ms", "_coverage");
    ARRAY_EACH (bucket, selection->buckets.list) {
        for (bucket_rows_start(&coverage, bucket->id); bucket_rows_next(&coverage);) {
            int64_t host_id = sqlite3_column_int64(coverage.rows, 1);
            uint64_t group = map_get(&selection->hosts, MAP_KEY(0, host_id)) - 1;
            profile->groups.items[group].seconds +=
                watch_add(&watches[group], bucket->time, bucket->duration,
                          sqlite3_column_int64(coverage.rows, 0));
        }
    }
}

void selection_add_times(struct selection *selection)
{
    const struct builder *builder = selection->builder;
    times_add(builder->profile, builder->request, &selection->buckets);
    if (times_are_by_host(builder->request))
        add_times_of_hosts(selection);
}
