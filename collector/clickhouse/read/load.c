/* ClickHouse selects the samples and adds them up by stack. Stacks are judged here, so that
 * expressions mean the same for every source. For a grouped profile ClickHouse is then told which
 * stacks count as one, and adds up again by that and by group. No sample leaves the server. */
#include "collector/clickhouse/read/load.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/conditions.h"
#include "collector/clickhouse/read/stacks.h"
#include "collector/profile/times.h"

/* ClickHouse's sums wrap around, so weights are added in halves. */
#define COST "sum(count), sum(bitShiftRight(weight, 32)), sum(bitAnd(weight, 4294967295))"
#define WATCHED "least(sum(watched_ms), greatest(max(end_ms) - min(first_ms), 0))"

struct load {
    struct clickhouse *client;
    struct builder builder;
    struct selected_buckets buckets;
    struct map bucket_numbers; /* By time and duration, the index plus one. */
    struct fleet_stacks stacks;
    uint32_t first_day, last_day;
    struct buffer text;
    char *on_series; /* Conditions: on a sample's series; */
    char *on_hosts;  /* on rows of the selected hosts, event and time; */
    char *on_range;  /* and on samples, so that the key of their table is used. */
};

static void load_deinit(struct load *load)
{
    builder_deinit(&load->builder);
    ARRAY_FREE(load->buckets.list);
    map_deinit(&load->bucket_numbers);
    fleet_stacks_deinit(&load->stacks);
    buffer_deinit(&load->text);
    free(load->on_series);
    free(load->on_hosts);
    free(load->on_range);
}

/* Takes over the SQL. */
static void select_rows(struct load *load, char *sql, clickhouse_row_reader *read_row)
{
    clickhouse_run(load->client,
                   &(struct clickhouse_request){sql, .read_row = read_row, .context = load});
    free(sql);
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
    bucket.weight = cursor_u8(row) ? -1 : 0;
    uint32_t first_day = cursor_u32(row), last_day = cursor_u32(row);
    if (row->failed)
        return;
    ARRAY_PUSH(load->buckets.list, bucket);
    map_put(&load->bucket_numbers, MAP_KEY(bucket.time, bucket.duration), load->buckets.list.count);
    load->first_day = MIN(load->first_day, first_day);
    load->last_day = MAX(load->last_day, last_day);
}

static void select_buckets(struct load *load)
{
    const struct filter *filter = load->builder.request->filter;
    AUTO_FREE char *on_time = conditions_on_time(filter, load->builder.profile->event);
    load->on_series = conditions_on_series(filter);
    load->on_hosts = !filter_narrows_series(filter)
                         ? string_format("%s AND " IS_NOT_VOID, on_time)
                         : string_format("%s AND " IS_NOT_VOID " AND host GLOBAL IN "
                                         "(SELECT DISTINCT host FROM _series WHERE %s)",
                                         on_time, load->on_series);
    select_rows(
        load,
        string_format("SELECT time, duration, max(watched), max(samples) > 0, min(first_day), "
                      "max(last_day) FROM (SELECT time, duration, " WATCHED " AS watched, "
                      "sum(sampled) AS samples, min(day) AS first_day, max(day) AS last_day "
                      "FROM _coverage WHERE %s GROUP BY time, duration, host) "
                      "GROUP BY time, duration ORDER BY time, duration",
                      load->on_hosts),
        read_bucket);
    if (load->buckets.list.count == 0)
        return;
    int64_t first = load->buckets.list.items[0].time;
    int64_t last = load->buckets.list.items[load->buckets.list.count - 1].time;
    load->on_range = string_format(
        "%s AND hour BETWEEN %" PRId64 " AND %" PRId64 " AND time BETWEEN %" PRId64 " AND %" PRId64,
        load->on_hosts, first / CLICKHOUSE_HOUR_S, last / CLICKHOUSE_HOUR_S, first, last);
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
    load->buckets.list.items[number - 1].weight = (double)weight;
    load->buckets.list.items[number - 1].is_shared = is_shared;
}

static void weigh_buckets(struct load *load)
{
    ARRAY_EACH (bucket, load->buckets.list)
        bucket->weight = 0;
    select_rows(load,
                string_format("SELECT time, duration, sumIf(weight, %s), countIf(NOT (%s)) > 0 "
                              "FROM _samples WHERE %s GROUP BY time, duration",
                              load->on_series, load->on_series, load->on_range),
                read_bucket_weight);
}

static void read_stack_sum(void *context, struct cursor *row)
{
    struct load *load = context;
    uint64_t id = cursor_u64(row);
    struct cost cost = take_cost(row);
    if (!row->failed)
        fleet_stacks_add(&load->stacks, id, cost);
}

static void select_stacks(struct load *load, bool is_grouped)
{
    select_rows(load,
                string_format("SELECT stack_id, " COST
                              " FROM _samples WHERE %s AND %s GROUP BY stack_id",
                              load->on_range, load->on_series),
                read_stack_sum);
    AUTO_FREE char *days =
        string_format("day BETWEEN %" PRIu32 " AND %" PRIu32, load->first_day, load->last_day);
    fleet_stacks_build(&load->stacks, load->client, days, &load->builder, !is_grouped);
}

/* A row has a group's name, the time, the built stack plus one, and a cost. */
static void read_group_sum(void *context, struct cursor *row)
{
    struct load *load = context;
    struct builder *builder = &load->builder;
    struct cursor name = row_take_text(row);
    int64_t time = (int64_t)cursor_u64(row);
    uint32_t stack = cursor_u32(row);
    struct cost cost = take_cost(row);
    if (row->failed || stack == 0) /* Such a stack has arrived since they were fetched. */
        return;
    uint32_t group = builder->request->time_steps
                         ? times_step_at(builder->profile, time)
                         : builder_group(builder, row_text(name, &load->text));
    if (group < builder->profile->groups.count && stack <= builder->profile->nodes.count)
        builder_add_cost(builder, group, stack - 1, cost);
}

static void select_groups(struct load *load, bool has_stacks)
{
    const struct profile_request *request = load->builder.request;
    const struct profile *profile = load->builder.profile;
    AUTO_FREE char *name =
        request->group_by ? conditions_group_name(request->group_by) : string_copy("''");
    AUTO_FREE char *step =
        !request->time_steps
            ? string_copy("toInt64(0)")
            : string_format("toInt64(time - (time - (%" PRId64 ")) %% %" PRId64 ")",
                            profile->groups.items[0].time, profile->step_s);
    AUTO_FREE char *sql = string_format("SELECT %s AS group_name, %s AS step, %s AS stack, " COST
                                        " FROM _samples %s WHERE %s AND %s "
                                        "GROUP BY group_name, step, stack",
                                        name, step, has_stacks ? "built" : "toUInt32(1)",
                                        has_stacks ? "ANY LEFT JOIN given USING (stack_id)" : "",
                                        load->on_range, load->on_series);
    SCOPED_BUFFER given = {0};
    ARRAY_EACH (stack, load->stacks.list) {
        row_put_64(&given, stack->id);
        row_put_32(&given, stack->built + 1);
    }
    clickhouse_run(load->client,
                   &(struct clickhouse_request){sql, .given = has_stacks ? &given : NULL,
                                                .given_columns = "stack_id UInt64, built UInt32",
                                                .read_row = read_group_sum, .context = load});
}

static void read_host_time(void *context, struct cursor *row)
{
    struct load *load = context;
    struct profile *profile = load->builder.profile;
    struct cursor host = row_take_text(row);
    int64_t watched_ms = (int64_t)cursor_u64(row);
    const char *name = row_text(host, &load->text);
    if (!row->failed && names_has(&profile->group_names, name))
        profile->groups.items[builder_group(&load->builder, name)].seconds =
            MIN((double)watched_ms / 1000, profile->seconds);
}

static void add_times_of_hosts(struct load *load)
{
    select_rows(
        load,
        string_format("SELECT host, sum(watched) FROM (SELECT host, " WATCHED " AS watched "
                      "FROM _coverage WHERE %s GROUP BY time, duration, host) GROUP BY host",
                      load->on_hosts),
        read_host_time);
}

void fleet_load(struct clickhouse *client, const struct profile_request *request,
                struct profile *profile)
{
    SCOPED(load) load = {client, {request, profile}, .first_day = UINT32_MAX};
    select_buckets(&load);
    if (load.buckets.list.count == 0)
        return;
    if (filter_narrows_series(request->filter))
        weigh_buckets(&load);
    if (request->time_steps)
        times_plan_steps(profile, request, &load.buckets);
    else if (!request->group_by)
        builder_group(&load.builder, "");

    bool needs_stacks = builder_needs_stacks(request);
    bool is_grouped = request->group_by || request->time_steps;
    if (needs_stacks)
        select_stacks(&load, is_grouped);
    if (!needs_stacks || (is_grouped && load.stacks.list.count > 0))
        select_groups(&load, needs_stacks);
    times_add(profile, request, &load.buckets);
    if (times_are_by_host(request))
        add_times_of_hosts(&load);
}
