/* The steps of collector/profile/load.h for ClickHouse. No individual sample leaves the server.
 *
 * ClickHouse selects the samples and adds them up by stack. The stacks are then fetched and
 * filtered here, so that --focus and --ignore mean the same for every source. For a grouped profile
 * a second query uploads the number that the builder gave each stack, and ClickHouse adds the
 * samples up again by that number and by group. */
#include "collector/clickhouse/read/load.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/stacks.h"
#include "collector/profile/load.h"

/* ClickHouse's sums wrap around on overflow. The high and low halves of the weights are therefore
 * added separately, and take_cost joins them. */
#define COST "sum(count), sum(bitShiftRight(weight, 32)), sum(bitAnd(weight, 4294967295))"
/* How long one host was sampled in one bucket. Batches can overlap, so the sum of their times is
 * capped by the time from the start of the first to the end of the last. */
#define WATCHED "least(sum(watched_ms), greatest(max(end_ms) - min(first_ms), 0))"

struct load {
    struct profile_load common;
    struct clickhouse *client;
    struct map bucket_numbers; /* Maps a time and a duration to the bucket's index plus one. */
    struct selected_stacks stacks;
    uint32_t first_day, last_day; /* The range of partitions that hold the selected samples. */
    struct buffer scratch;
    /* These are SQL conditions. on_series selects by field and label. on_hosts selects the event,
     * the time, and every host that has a selected series. on_range is on_hosts with more bounds on
     * the time, which let ClickHouse use the primary key of _samples. */
    char *on_series, *on_hosts, *on_range;
};

static void load_deinit(struct load *load)
{
    profile_load_deinit(&load->common);
    map_deinit(&load->bucket_numbers);
    ARRAY_FREE(load->stacks.list);
    buffer_deinit(&load->scratch);
    free(load->on_series);
    free(load->on_hosts);
    free(load->on_range);
}

static void append_field(struct buffer *sql, enum field field)
{
    buffer_append_string(sql, field == FIELD_PID ? "if(pid < 0, '', toString(pid))"
                                                 : field_names[field]);
}

/* For a missing key indexOf returns 0, and element 0 of an array is the empty string. */
static void append_label(struct buffer *sql, const char *key)
{
    buffer_append_string(sql, "label_values[indexOf(label_keys, ");
    sql_append_literal(sql, key);
    buffer_append_string(sql, ")]");
}

static void append_field_condition(struct buffer *sql, const struct filter *filter,
                                   enum field field)
{
    const char *before = " AND (";
    ARRAY_EACH (value, filter->values[field]) {
        buffer_append_string(sql, before);
        if (filter_is_prefix(field, *value))
            buffer_printf(sql, "substring(%s, 1, %zu)", field_names[field], strlen(*value));
        else
            append_field(sql, field);
        buffer_append_string(sql, " = ");
        sql_append_literal(sql, *value);
        before = " OR ";
    }
    buffer_append_string(sql, filter->values[field].count ? ")" : "");
}

static void append_label_condition(struct buffer *sql, const struct filter *filter, const char *key)
{
    buffer_append_string(sql, " AND ");
    append_label(sql, key);
    const char *before = " IN (";
    ARRAY_EACH (label, filter->labels) {
        if (strcmp(label->key, key) != 0)
            continue;
        buffer_append_string(sql, before);
        sql_append_literal(sql, label->value);
        before = ", ";
    }
    buffer_append_string(sql, ")");
}

/* Returns the filter's conditions on fields and labels as SQL for _series or _samples. They must
 * mean the same as filter_accepts and filter_accepts_labels. The caller frees the result. */
static char *series_condition(const struct filter *filter)
{
    struct buffer sql = {0};
    buffer_append_string(&sql, "1");
    for (enum field field = 0; field < FIELD_COUNT; field++)
        append_field_condition(&sql, filter, field);
    ARRAY_EACH (label, filter->labels)
        append_label_condition(&sql, filter, label->key);
    return buffer_take_string(&sql);
}

/* Returns an SQL condition on `event`, `time` and `duration`. The caller frees it. */
static char *time_condition(const struct filter *filter, const char *event)
{
    struct buffer sql = {0};
    buffer_append_string(&sql, "event = ");
    sql_append_literal(&sql, event);
    if (filter->has_since)
        buffer_printf(&sql, " AND time + duration > %" PRId64, filter->since);
    if (filter->has_until)
        buffer_printf(&sql, " AND time < %" PRId64, filter->until);
    return buffer_take_string(&sql);
}

static struct cost take_cost(struct cursor *row)
{
    uint64_t count = cursor_u64(row);
    unsigned __int128 weight = (unsigned __int128)cursor_u64(row) << 32;
    weight += cursor_u64(row);
    return (struct cost){MIN(count, (uint64_t)INT64_MAX), (uint64_t)MIN(weight, INT64_MAX)};
}

static void read_bucket(void *context, struct cursor *row)
{
    struct load *load = context;
    struct selected_bucket bucket = {.time = (int64_t)cursor_u64(row)};
    bucket.duration = cursor_u32(row);
    bucket.watched_ms = (int64_t)cursor_u64(row);
    bool has_samples = cursor_u8(row);
    bucket.weight = has_samples ? -1 : 0;
    uint32_t first_day = cursor_u32(row), last_day = cursor_u32(row);
    if (row->failed)
        return;
    ARRAY_PUSH(load->common.buckets, bucket);
    map_put(&load->bucket_numbers, MAP_KEY(bucket.time, bucket.duration),
            load->common.buckets.count);
    load->first_day = MIN(load->first_day, first_day);
    load->last_day = MAX(load->last_day, last_day);
}

static void read_bucket_weight(void *context, struct cursor *row)
{
    struct load *load = context;
    uint64_t time = cursor_u64(row);
    uint64_t number = map_get(&load->bucket_numbers, MAP_KEY(time, cursor_u32(row)));
    uint64_t weight = cursor_u64(row);
    bool is_shared = cursor_u8(row);
    if (row->failed || !number)
        return;
    load->common.buckets.items[number - 1].weight = (double)weight;
    load->common.buckets.items[number - 1].is_shared = is_shared;
}

static void select_bucket_weights(struct load *load)
{
    ARRAY_EACH (bucket, load->common.buckets)
        bucket->weight = 0;
    clickhouse_select(load->client, read_bucket_weight, load,
                      "SELECT time, duration, sumIf(weight, %s), countIf(NOT (%s)) > 0 "
                      "FROM _samples WHERE %s GROUP BY time, duration",
                      load->on_series, load->on_series, load->on_range);
}

static void select_buckets(void *context)
{
    struct load *load = context;
    const struct filter *filter = load->common.builder.request->filter;
    AUTO_FREE char *on_time = time_condition(filter, load->common.builder.profile->event);
    load->on_series = series_condition(filter);
    if (filter_narrows_series(filter))
        load->on_hosts = string_format("%s AND " IS_NOT_VOIDED " AND host GLOBAL IN "
                                       "(SELECT DISTINCT host FROM _series WHERE %s)",
                                       on_time, load->on_series);
    else
        load->on_hosts = string_format("%s AND " IS_NOT_VOIDED, on_time);
    clickhouse_select(load->client, read_bucket, load,
                      "SELECT time, duration, max(watched), max(samples) > 0, min(first_day), "
                      "max(last_day) FROM (SELECT time, duration, " WATCHED " AS watched, "
                      "sum(sampled) AS samples, min(day) AS first_day, max(day) AS last_day "
                      "FROM _coverage WHERE %s GROUP BY time, duration, host) "
                      "GROUP BY time, duration ORDER BY time, duration",
                      load->on_hosts);
    size_t count = load->common.buckets.count;
    if (count == 0)
        return;
    int64_t first = load->common.buckets.items[0].time;
    int64_t last = load->common.buckets.items[count - 1].time;
    load->on_range = string_format(
        "%s AND hour BETWEEN %" PRId64 " AND %" PRId64 " AND time BETWEEN %" PRId64 " AND %" PRId64,
        load->on_hosts, first / CLICKHOUSE_HOUR_S, last / CLICKHOUSE_HOUR_S, first, last);
    if (filter_narrows_series(filter))
        select_bucket_weights(load);
}

static void read_stack_cost(void *context, struct cursor *row)
{
    struct load *load = context;
    uint64_t id = cursor_u64(row);
    struct cost cost = take_cost(row);
    if (!row->failed)
        ARRAY_PUSH(load->stacks.list, (struct selected_stack){.id = id, .cost = cost});
}

static void read_stacks(void *context)
{
    struct load *load = context;
    clickhouse_select(load->client, read_stack_cost, load,
                      "SELECT stack_id, " COST " FROM _samples WHERE %s AND %s GROUP BY stack_id",
                      load->on_range, load->on_series);
    selected_stacks_build(&load->stacks, load->client, load->first_day, load->last_day,
                          &load->common.builder);
}

/* A row has the name of a group, the start of a time step, the builder's number for the stack plus
 * one, and a cost. The number is 0 for a stack that arrived after the stacks were fetched, and the
 * samples of such a stack are left out. */
static void read_group_cost(void *context, struct cursor *row)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    struct cursor name = row_take_text(row);
    int64_t time = (int64_t)cursor_u64(row);
    uint32_t stack = cursor_u32(row);
    struct cost cost = take_cost(row);
    if (row->failed || stack == 0)
        return;
    uint32_t group = builder->request->time_steps
                         ? profile_group_at(builder->profile, time)
                         : builder_group(builder, row_text(name, &load->scratch));
    if (group < builder->profile->groups.count && stack <= builder->profile->nodes.count)
        builder_add_cost(builder, group, stack - 1, cost);
}

/* Appends the columns group_name and step. */
static void append_group_columns(struct buffer *sql, const struct builder *builder)
{
    const char *group_by = builder->request->group_by;
    if (!group_by)
        buffer_append_string(sql, "''");
    else if (field_by_name(group_by) == FIELD_COUNT)
        append_label(sql, group_by);
    else
        append_field(sql, field_by_name(group_by));
    buffer_append_string(sql, " AS group_name, ");
    if (builder->request->time_steps)
        buffer_printf(sql, "toInt64(time - (time - (%" PRId64 ")) %% %" PRId64 ") AS step",
                      builder->profile->groups.items[0].time, builder->profile->step_s);
    else
        buffer_append_string(sql, "toInt64(0) AS step");
}

static void read_group_costs(void *context)
{
    struct load *load = context;
    bool has_stacks = builder_needs_stacks(&load->common.builder);
    if (has_stacks && load->stacks.list.count == 0)
        return;
    SCOPED_BUFFER sql = {0};
    buffer_append_string(&sql, "SELECT ");
    append_group_columns(&sql, &load->common.builder);
    buffer_printf(&sql,
                  ", %s AS stack, " COST " FROM _samples %s WHERE %s AND %s "
                  "GROUP BY group_name, step, stack",
                  has_stacks ? "built" : "toUInt32(1)",
                  has_stacks ? "ANY LEFT JOIN given USING (stack_id)" : "", load->on_range,
                  load->on_series);
    SCOPED_BUFFER numbers = {0};
    ARRAY_EACH (stack, load->stacks.list) {
        row_put_64(&numbers, stack->id);
        row_put_32(&numbers, stack->built + 1);
    }
    struct clickhouse_request request = {
        .sql = buffer_string(&sql),
        .given_rows = has_stacks ? &numbers : NULL,
        .given_columns = "stack_id UInt64, built UInt32",
        .read_row = read_group_cost,
        .context = load,
    };
    clickhouse_run(load->client, &request);
}

static void read_host_time(void *context, struct cursor *row)
{
    struct load *load = context;
    struct builder *builder = &load->common.builder;
    const char *host = row_text(row_take_text(row), &load->scratch);
    int64_t start = (int64_t)cursor_u64(row);
    int64_t end = (int64_t)cursor_u64(row);
    int64_t watched_ms = (int64_t)cursor_u64(row);
    if (!row->failed && names_has(&builder->profile->group_names, host))
        profile_load_add_host_time(&load->common, builder_group(builder, host), start, end - start,
                                   watched_ms);
}

/* A row for each host and bucket could be millions of rows, so the server adds up each host's
 * buckets into one interval. */
static void read_host_times(void *context)
{
    struct load *load = context;
    clickhouse_select(load->client, read_host_time, load,
                      "SELECT host, min(time), max(time + duration), sum(watched) "
                      "FROM (SELECT host, time, duration, " WATCHED " AS watched "
                      "FROM _coverage WHERE %s GROUP BY time, duration, host) GROUP BY host",
                      load->on_hosts);
}

void clickhouse_load_profile(struct clickhouse *client, const struct profile_request *request,
                             struct profile *profile)
{
    static const struct load_steps steps = {select_buckets, read_stacks, read_group_costs,
                                            read_host_times};
    SCOPED(load) load = {.common.builder = {request, profile}, .client = client};
    load.first_day = UINT32_MAX;
    profile_load_run(&load.common, &steps, &load);
}
