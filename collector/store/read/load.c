/* The steps of collector/profile/load.h for SQLite.
 *
 * SQL costs too much for each row, so reports do not read the table _samples. They decode the same
 * samples from packed blocks (../block.h) and add them up in an array indexed by stack id. When
 * a request selects everything, the ready-made sums in _totals can replace that scan.
 *
 * The store splits a sample's properties over three tables: a host has workloads (service,
 * container, command and labels), and a workload has series (thread, pid and state). The filter is
 * applied at each level in turn, so that nothing below a rejected host or workload is read. */
#include "collector/store/read/load.h"

#include <jansson.h>

#include "collector/profile/load.h"
#include "collector/store/block.h"
#include "collector/store/read/stack_reader.h"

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
    /* Reading one row of _totals takes about as long as decoding this many packed samples. */
    ROW_COST_IN_SAMPLES = 16,
    PREFETCH_DISTANCE = 16,
};

struct load {
    struct profile_load common;
    struct db *db;
    int64_t event_id;
    /* The request needs no hosts, processes or labels, so `series` and `hosts` are left empty. */
    bool has_all_series;
    /* Holds a uint32_t for each id in _series: its index in profile->groups plus one, or 0 if the
     * filter rejects it. */
    struct id_array series;
    /* Maps the id of each selected host to the value that one of its series has in `series`. */
    struct map hosts;
    /* At most half of the hosts are selected, so looking each one up is faster than a scan. */
    bool has_few_hosts;

    struct id_array sums; /* Holds a struct stack_sum for each stack id. */
    /* The sums are scattered over memory, so most additions would miss the CPU's cache. Each sum is
     * therefore prefetched, and its addition waits in this ring until its slot is needed again. */
    struct addition {
        struct stack_sum *sum;
        struct cost cost;
    } additions[PREFETCH_DISTANCE];
    size_t addition_count;
};

static void load_deinit(struct load *load)
{
    profile_load_deinit(&load->common);
    id_array_deinit(&load->series);
    map_deinit(&load->hosts);
    id_array_deinit(&load->sums);
}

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

/* Records which series (rows of _series) of one row of _workloads pass the filter, and their
 * groups. group_field is FIELD_COUNT if the request groups by a label, or not at all. */
static void select_in_workload(struct load *load, enum field group_field, int64_t host_id,
                               sqlite3_stmt *workload)
{
    struct builder *builder = &load->common.builder;
    uint32_t group = 0;
    if (group_field <= FIELD_COMM)
        group = builder_group(builder, db_text(workload, (int)group_field));
    else if (group_field == FIELD_COUNT && builder->request->group_by)
        group = group_by_label(builder, db_text(workload, WORKLOAD_LABELS_COLUMN));

    bool has_selected_series = false;
    sqlite3_stmt *series =
        DB_QUERY(load->db, SERIES_SQL, DB_INT(db_int(workload, WORKLOAD_ID_COLUMN)));
    while (db_step(load->db, series)) {
        if (!accepts_fields(builder->request->filter, series, FIELD_THREAD, FIELD_STATE))
            continue;
        if (group_field >= FIELD_THREAD && group_field <= FIELD_STATE)
            group = builder_group(builder, db_text(series, (int)group_field));
        uint32_t *slot = id_array_touch(&load->series, db_uint(series, SERIES_ID_COLUMN));
        if (slot)
            *slot = group + 1;
        has_selected_series = true;
    }
    if (has_selected_series)
        map_put(&load->hosts, MAP_KEY(0, host_id), group + 1);
}

static void select_in_host(struct load *load, int64_t host_id)
{
    const struct profile_request *request = load->common.builder.request;
    enum field group_field = request->group_by ? field_by_name(request->group_by) : FIELD_COUNT;
    sqlite3_stmt *workload = DB_QUERY(load->db, WORKLOADS_SQL, DB_INT(host_id));
    while (db_step(load->db, workload))
        if (accepts_fields(request->filter, workload, FIELD_SERVICE, FIELD_COMM) &&
            filter_accepts_labels(request->filter, db_text(workload, WORKLOAD_LABELS_COLUMN)))
            select_in_workload(load, group_field, host_id, workload);
}

static void select_series(struct load *load)
{
    struct db *db = load->db;
    load->series = id_array_make(DB_RUN(db, "SELECT max(id) FROM _series"), sizeof(uint32_t));
    sqlite3_stmt *host = DB_QUERY(db, "SELECT name, id FROM _hosts");
    size_t host_count = 0;
    for (; db_step(db, host); host_count++)
        if (filter_accepts(load->common.builder.request->filter, FIELD_HOST, db_text(host, 0)))
            select_in_host(load, db_int(host, 1));
    load->has_few_hosts = load->hosts.count * 2 <= host_count;
}

/* Two queries that read one column and host_id from _coverage or _blocks, for one time bucket. */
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

/* Iterates over the rows of _coverage or _blocks for one time bucket, event and set of hosts. */
struct bucket_rows {
    const struct load *load;
    const struct bucket_sql *sql;
    int64_t bucket_id;
    sqlite3_stmt *row;
    struct map_entry *host; /* The host that is being read, if load->has_few_hosts. */
};

static struct bucket_rows bucket_rows_start(const struct load *load, const struct bucket_sql *sql,
                                            int64_t bucket_id)
{
    struct bucket_rows rows = {load, sql, bucket_id};
    if (!load->has_few_hosts)
        rows.row = DB_QUERY(load->db, sql->all_hosts, DB_INT(bucket_id), DB_INT(load->event_id));
    return rows;
}

static bool bucket_rows_next(struct bucket_rows *rows)
{
    const struct load *load = rows->load;
    for (;;) {
        while (rows->row && db_step(load->db, rows->row))
            if (load->has_all_series || map_get(&load->hosts, MAP_KEY(0, db_int(rows->row, 1))))
                return true;
        rows->host = load->has_few_hosts ? map_next(&load->hosts, rows->host) : NULL;
        if (!rows->host)
            return false;
        rows->row = DB_QUERY(load->db, rows->sql->one_host, DB_INT(rows->bucket_id),
                             DB_INT(load->event_id), DB_INT(rows->host->key.low));
    }
}

static void select_buckets(void *context)
{
    struct load *load = context;
    const struct profile_request *request = load->common.builder.request;
    load->event_id = DB_RUN(load->db, "SELECT id FROM _events WHERE name = ?",
                            DB_TEXT(load->common.builder.profile->event));
    load->has_all_series = !request->group_by && !filter_narrows_series(request->filter);
    if (load->event_id == 0)
        return;
    if (!load->has_all_series)
        select_series(load);

    sqlite3_stmt *row = DB_QUERY(load->db, "SELECT id, time, duration FROM _buckets ORDER BY time");
    while (db_step(load->db, row)) {
        struct selected_bucket bucket = {.id = db_int(row, 0),
                                         .time = db_int(row, 1),
                                         .duration = db_int(row, 2),
                                         .watched_ms = -1,
                                         .weight = -1};
        if (!filter_accepts_interval(request->filter, bucket.time, bucket.duration))
            continue;
        /* Find the longest that any host was sampled. None can exceed the bucket's duration. */
        struct bucket_rows coverage = bucket_rows_start(load, &coverage_sql, bucket.id);
        while (bucket.watched_ms < bucket.duration * 1000 && bucket_rows_next(&coverage))
            bucket.watched_ms = MAX(bucket.watched_ms, db_int(coverage.row, 0));
        if (bucket.watched_ms >= 0)
            ARRAY_PUSH(load->common.buckets, bucket);
    }
}

/* Is called with the packed samples of one selected series in one block. Returns their weight. */
typedef double entries_visitor(struct load *load, uint32_t group, struct block_group *entries);

static void scan_block(struct load *load, struct selected_bucket *bucket, struct cursor block,
                       entries_visitor *visit)
{
    static const uint32_t only_group = 1; /* Group 0, plus one as in load->series. */
    const struct builder *builder = &load->common.builder;
    /* A profile is never grouped both by time and by group_by, so time_group or *group - 1 is 0. */
    uint32_t time_group =
        builder->request->time_steps ? profile_group_at(builder->profile, bucket->time) : 0;
    struct block_group entries;
    while (block.left > 0 && block_next_group(&block, &entries)) {
        const uint32_t *group =
            load->has_all_series ? &only_group : id_array_find(&load->series, entries.series_id);
        if (group && *group)
            bucket->weight += visit(load, time_group + (*group - 1), &entries);
        else
            bucket->is_shared = true;
    }
    if (block.failed)
        db_fail_damaged(load->db, "a block of samples is cut short");
}

/* Visits all selected samples, and sets `weight` and `is_shared` in each bucket. */
static void scan_samples(struct load *load, entries_visitor *visit)
{
    ARRAY_EACH (bucket, load->common.buckets) {
        bucket->weight = 0;
        struct bucket_rows blocks = bucket_rows_start(load, &blocks_sql, bucket->id);
        while (bucket_rows_next(&blocks))
            scan_block(load, bucket, db_blob(blocks.row, 0), visit);
    }
}

static void read_host_times(void *context)
{
    struct load *load = context;
    ARRAY_EACH (bucket, load->common.buckets) {
        struct bucket_rows coverage = bucket_rows_start(load, &coverage_sql, bucket->id);
        while (bucket_rows_next(&coverage)) {
            int64_t host_id = db_int(coverage.row, 1);
            uint32_t group = (uint32_t)map_get(&load->hosts, MAP_KEY(0, host_id)) - 1;
            profile_load_add_host_time(&load->common, group, bucket->time, bucket->duration,
                                       db_int(coverage.row, 0));
        }
    }
}

static inline bool next_entry(struct load *load, struct block_group *entries, struct cost *cost)
{
    if (entries->entries.left == 0)
        return false;
    if (!block_next_entry(entries)) {
        db_fail_damaged(load->db, "a block of samples is cut short");
        return false;
    }
    *cost = (struct cost){entries->count, entries->weight};
    return true;
}

static inline void finish_addition(const struct addition *addition)
{
    if (addition->sum)
        cost_add(&addition->sum->cost, addition->cost);
}

static inline void add_to_stack(struct load *load, uint64_t stack_id, struct cost cost)
{
    struct addition *addition = &load->additions[load->addition_count++ % PREFETCH_DISTANCE];
    finish_addition(addition);
    *addition = (struct addition){id_array_touch(&load->sums, stack_id), cost};
    __builtin_prefetch(addition->sum, 1);
    if (!addition->sum)
        db_fail_damaged(load->db, "samples refer to a stack that is missing");
}

static double sum_by_stack(struct load *load, uint32_t group, struct block_group *entries)
{
    (void)group;
    struct block_group copy = *entries; /* The compiler can keep a local copy in registers. */
    struct cost whole = {0}, cost;
    while (next_entry(load, &copy, &cost)) {
        add_to_stack(load, copy.stack_id, cost);
        cost_add(&whole, cost);
    }
    return (double)whole.weight;
}

static double sum_by_group(struct load *load, uint32_t group, struct block_group *entries)
{
    struct cost whole = {0}, cost;
    while (next_entry(load, entries, &cost)) {
        const struct stack_sum *sum = id_array_find(&load->sums, entries->stack_id);
        builder_add_cost(&load->common.builder, group, sum ? sum->stack : 0, cost);
        cost_add(&whole, cost);
    }
    return (double)whole.weight;
}

static void read_totals(struct load *load)
{
    sqlite3_stmt *row =
        DB_QUERY(load->db, "SELECT stack_id, count, weight FROM _totals WHERE event_id = ?",
                 DB_INT(load->event_id));
    while (db_step(load->db, row))
        add_to_stack(load, db_uint(row, 0), (struct cost){db_uint(row, 1), db_uint(row, 2)});
}

/* Returns whether _totals has the sums that the request needs, and is faster than a scan. */
static bool should_use_totals(const struct load *load)
{
    const struct filter *filter = load->common.builder.request->filter;
    return !filter_narrows_series(filter) && !filter_narrows_time(filter) &&
           DB_RUN(load->db, "SELECT total(sampled) > ? FROM _hosts",
                  DB_INT(load->sums.end * ROW_COST_IN_SAMPLES));
}

static void read_stacks(void *context)
{
    struct load *load = context;
    int64_t last_stack_id = DB_RUN(load->db, "SELECT max(id) FROM _stacks");
    load->sums = id_array_make(last_stack_id, sizeof(struct stack_sum));
    if (should_use_totals(load))
        read_totals(load);
    else
        scan_samples(load, sum_by_stack);
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++)
        finish_addition(&load->additions[i]);
    stack_reader_run(load->db, &load->common.builder, &load->sums, load->addition_count);
}

static void read_group_costs(void *context)
{
    scan_samples(context, sum_by_group);
}

void sqlite_load_profile(struct db *db, const struct profile_request *request,
                         struct profile *profile)
{
    static const struct load_steps steps = {select_buckets, read_stacks, read_group_costs,
                                            read_host_times};
    SCOPED(load) load = {.common.builder = {request, profile}, .db = db};
    profile_load_run(&load.common, &steps, &load);
}
