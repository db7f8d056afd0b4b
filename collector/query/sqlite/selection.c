#include "collector/query/sqlite/selection.h"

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
    struct names *groups;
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
    if (matcher->group_field <= FIELD_COMM)
        return names_intern(matcher->groups,
                            reader_text(matcher->workloads, (int)matcher->group_field));
    if (!matcher->group_by || matcher->group_field != FIELD_COUNT)
        return names_intern(matcher->groups, "");
    json_auto_t *labels =
        json_loads(reader_text(matcher->workloads, WORKLOAD_LABELS_COLUMN), 0, NULL);
    const char *value = json_string_value(json_object_get(labels, matcher->group_by));
    return names_intern(matcher->groups, value ? value : "");
}

/* Selects among the series of the current workload, and says whether it found any. */
static bool match_series(const struct matcher *matcher)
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
            group = names_intern(matcher->groups, reader_text(series, (int)matcher->group_field));
        uint32_t *slot = id_array_touch(&matcher->selection->series,
                                        (uint64_t)sqlite3_column_int64(series, SERIES_ID_COLUMN));
        if (slot)
            *slot = group + 1;
        found = true;
    }
    return found;
}

static bool match_workloads(const struct matcher *matcher, int64_t host_id)
{
    sqlite3_stmt *workloads = matcher->workloads;
    bool found = false;
    READER_BIND(workloads, host_id);
    while (reader_next(matcher->selection->reader, workloads))
        if (accepts_fields(matcher->filter, workloads, FIELD_SERVICE, FIELD_COMM) &&
            filter_accepts_labels(matcher->filter, reader_text(workloads, WORKLOAD_LABELS_COLUMN)))
            found |= match_series(matcher);
    return found;
}

static void select_series(struct selection *selection, const struct profile_request *request,
                          struct names *groups)
{
    struct reader *reader = selection->reader;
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
        .groups = groups,
        .workloads = workloads,
        .series = series,
    };
    size_t host_count = 0;
    for (; reader_next(reader, hosts); host_count++) {
        int64_t id = sqlite3_column_int64(hosts, 1);
        if (filter_accepts(request->filter, FIELD_HOST, reader_text(hosts, 0)) &&
            match_workloads(&matcher, id))
            map_put(&selection->hosts, MAP_KEY(0, id), 1);
    }
    selection->has_few_hosts = selection->hosts.count * 2 <= host_count;
}

void selection_init(struct selection *selection, struct reader *reader,
                    const struct profile_request *request, struct names *groups)
{
    selection->reader = reader;
    selection->has_all_series = !request->group_by && !filter_narrows_series(request->filter);
    if (selection->has_all_series)
        names_intern(groups, "");
    else
        select_series(selection, request, groups);

    AUTO_ROWS rows =
        reader_prepare(reader, "SELECT id, time, duration FROM _buckets ORDER BY time");
    while (reader_next(reader, rows)) {
        struct selected_bucket bucket = {sqlite3_column_int64(rows, 0),
                                         sqlite3_column_int64(rows, 1),
                                         sqlite3_column_int64(rows, 2)};
        if (filter_accepts_interval(request->filter, bucket.time, bucket.duration))
            ARRAY_PUSH(selection->buckets, bucket);
    }
}

void selection_deinit(struct selection *selection)
{
    id_array_deinit(&selection->series);
    map_deinit(&selection->hosts);
    ARRAY_FREE(selection->buckets);
}

/* Steps through the rows that a table has for one bucket, one event and the selected hosts. */
struct bucket_rows {
    struct selection *selection;
    sqlite3_stmt *rows;
    int64_t bucket_id, event_id;
    struct map_entry *host;
    bool is_open;
};

static struct bucket_rows bucket_rows_make(struct selection *selection, const char *column,
                                           const char *table, int64_t event_id)
{
    AUTO_FREE char *sql =
        string_format("SELECT %s, host_id FROM %s WHERE bucket_id = ?1 AND event_id = ?2%s", column,
                      table, selection->has_few_hosts ? " AND host_id = ?3" : "");
    return (struct bucket_rows){selection, reader_prepare(selection->reader, sql),
                                .event_id = event_id};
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
    READER_BIND(walk->rows, bucket_id, walk->event_id);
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
        READER_BIND(walk->rows, walk->bucket_id, walk->event_id, (int64_t)walk->host->key.low);
        walk->is_open = true;
    }
}

static void scan_block(struct selection *selection, struct cursor block, selection_visitor *visit,
                       void *context)
{
    static const uint32_t only_group = 1;
    struct block_group entries;
    while (block.left > 0 && block_next_group(&block, &entries)) {
        const uint32_t *group = selection->has_all_series
                                    ? &only_group
                                    : id_array_find(&selection->series, entries.series_id);
        if (group && *group)
            visit(context, *group - 1, &entries);
    }
    if (block.failed)
        reader_fail_damaged(selection->reader, "a block of samples is cut short");
}

void selection_scan(struct selection *selection, int64_t event_id, selection_visitor *visit,
                    void *context)
{
    SCOPED(bucket_rows) blocks = bucket_rows_make(selection, "entries", "_blocks", event_id);
    ARRAY_EACH (bucket, selection->buckets) {
        for (bucket_rows_start(&blocks, bucket->id); bucket_rows_next(&blocks);) {
            const void *bytes = sqlite3_column_blob(blocks.rows, 0);
            size_t size = (size_t)sqlite3_column_bytes(blocks.rows, 0);
            scan_block(selection, cursor_over(bytes, size), visit, context);
        }
    }
}

double selection_seconds(struct selection *selection, int64_t event_id)
{
    SCOPED(bucket_rows) coverage = bucket_rows_make(selection, "watched_ms", "_coverage", event_id);
    int64_t total_ms = 0, counted_until_ms = INT64_MIN;
    ARRAY_EACH (bucket, selection->buckets) {
        int64_t watched_ms = 0;
        bucket_rows_start(&coverage, bucket->id);
        while (watched_ms < bucket->duration * 1000 && bucket_rows_next(&coverage))
            watched_ms = MAX(watched_ms, sqlite3_column_int64(coverage.rows, 0));
        /* Buckets of different widths or imports can overlap, and no time may count twice. */
        int64_t start_ms = MAX(bucket->time * 1000, counted_until_ms);
        watched_ms = MIN(watched_ms, (bucket->time + bucket->duration) * 1000 - start_ms);
        if (watched_ms > 0) {
            total_ms += watched_ms;
            counted_until_ms = start_ms + watched_ms;
        }
    }
    return (double)total_ms / 1000;
}
