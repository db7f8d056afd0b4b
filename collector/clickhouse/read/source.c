#include "collector/clickhouse/source.h"

#include <inttypes.h>

#include "collector/clickhouse/client/settings.h"
#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/host_times.h"
#include "collector/clickhouse/read/load.h"
#include "collector/clickhouse/read/range.h"
#include "collector/clickhouse/read/snapshot.h"
#include "collector/clickhouse/read/sql.h"

enum {
    MAX_LOAD_ATTEMPTS = 5,
};

struct clickhouse_source {
    struct source base;
    struct clickhouse client;
    uint64_t schema; /* The last migration that the server has run. */
};

static struct clickhouse *client_of(struct source *source)
{
    return &((struct clickhouse_source *)source)->client;
}

static void destroy(struct source *source)
{
    clickhouse_deinit(client_of(source));
    free(source);
}

static uint64_t count_voided(struct clickhouse *client)
{
    return clickhouse_number(client, "SELECT uniqExact(attempt) FROM `%s`._voided",
                             client->database);
}

/* A profile takes several queries, and ClickHouse has no snapshot that spans them. New samples do
 * no harm. But if a collector cancels a failed insert and repeats it meanwhile, its samples could
 * count twice, so the profile is then loaded again. */
static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    struct clickhouse *client = client_of(source);
    uint64_t voided = count_voided(client);
    for (int attempt = 0; attempt < MAX_LOAD_ATTEMPTS; attempt++) {
        uint64_t voided_before = voided;
        profile_reset(profile, profile->event);
        struct database_traits traits = {.has_schema_2 =
                                             ((struct clickhouse_source *)source)->schema >= 2,
                                         .has_voided_attempts = voided > 0};
        clickhouse_load_profile(client, traits, request, profile);
        voided = count_voided(client);
        if (voided == voided_before || client->failed)
            return clickhouse_check(client, err);
    }
    clickhouse_fail(client, 0, "collectors keep sending the same samples again; see their logs");
    return clickhouse_check(client, err);
}

/* Returns "TABLE WHERE CONDITION" for the rows that have this kind of value. The caller frees it.
 */
static char *find_rows_with_values(struct clickhouse *client, unsigned kind,
                                   const struct filter *range)
{
    if (!filter_narrows_time(range) && kind == FIELD_HOST)
        return string_copy("_hosts WHERE 1");
    if (!filter_narrows_time(range) || (kind != FIELD_HOST && kind != VALUES_OF_EVENTS))
        return range_find_series(client, range);
    AUTO_FREE char *on_time = range_of_coverage(range);
    return string_format("_coverage WHERE %s", on_time);
}

static bool get_values(struct source *source, unsigned kind, const struct filter *range,
                       struct names *values, struct error *err)
{
    struct clickhouse *client = client_of(source);
    AUTO_FREE char *rows = find_rows_with_values(client, kind, range);
    if (kind == VALUES_OF_LABELS)
        clickhouse_select(client, clickhouse_read_name, values,
                          "SELECT DISTINCT concat(k, '=', v) AS pair "
                          "FROM (SELECT DISTINCT label_keys, label_values FROM %s) "
                          "ARRAY JOIN label_keys AS k, label_values AS v ORDER BY pair",
                          rows);
    else if (kind == FIELD_PID)
        clickhouse_select(client, clickhouse_read_name, values,
                          "SELECT toString(pid) FROM %s AND pid >= 0 GROUP BY pid ORDER BY pid",
                          rows);
    else
        clickhouse_select(client, clickhouse_read_name, values,
                          "SELECT DISTINCT %s AS value FROM %s ORDER BY value",
                          kind == VALUES_OF_EVENTS ? "event" : field_names[kind], rows);
    return clickhouse_check(client, err);
}

static void read_span(void *context, struct cursor *row)
{
    int64_t *span = context;
    span[0] = (int64_t)cursor_u64(row);
    span[1] = (int64_t)cursor_u64(row);
}

static bool get_span(struct source *source, int64_t *start, int64_t *end, struct error *err)
{
    int64_t span[2] = {0};
    clickhouse_select(client_of(source), read_span, span,
                      "SELECT min(time), max(time + duration) FROM _coverage WHERE " IS_NOT_VOIDED
                      " HAVING sum(sampled) > 0");
    *start = span[0];
    *end = span[1];
    return clickhouse_check(client_of(source), err);
}

static bool get_spans(struct source *source, const struct span_request *request, struct error *err)
{
    if (((struct clickhouse_source *)source)->schema >= 2)
        clickhouse_visit_spans(client_of(source), request);
    return clickhouse_check(client_of(source), err);
}

static void read_host(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct host_facts host = {.name = clickhouse_take_name(row, &facts->strings)};
    host.arch = clickhouse_take_name(row, &facts->strings);
    host.kernel = clickhouse_take_name(row, &facts->strings);
    host.cpu_model = clickhouse_take_name(row, &facts->strings);
    host.agent_version = clickhouse_take_name(row, &facts->strings);
    host.cpus = (int64_t)cursor_u64(row);
    host.is_imported = cursor_u64(row) != 0;
    host.last_seen = (int64_t)cursor_u64(row);
    host.running_seen = (int64_t)cursor_u64(row);
    host.sampled = (int64_t)cursor_u64(row);
    host.lost = (int64_t)cursor_u64(row);
    host.clock_skew_s = (double)(int64_t)cursor_u64(row) / 1000;
    if (!row->failed)
        ARRAY_PUSH(facts->hosts, host);
}

static void read_runtime(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct runtime_facts runtime = {.host = clickhouse_take_name(row, &facts->strings)};
    runtime.name = clickhouse_take_name(row, &facts->strings);
    runtime.version = clickhouse_take_name(row, &facts->strings);
    runtime.path = clickhouse_take_name(row, &facts->strings);
    runtime.problem = clickhouse_take_name(row, &facts->strings);
    runtime.sampled = (int64_t)cursor_u64(row);
    runtime.unread = (int64_t)cursor_u64(row);
    runtime.since = (int64_t)cursor_u64(row);
    runtime.last_seen = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->runtimes, runtime);
}

static void read_loss(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct loss_facts loss = {.host = clickhouse_take_name(row, &facts->strings)};
    loss.event = clickhouse_take_name(row, &facts->strings);
    loss.reason = clickhouse_take_name(row, &facts->strings);
    loss.count = (int64_t)cursor_u64(row);
    loss.last_time = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->losses, loss);
}

static void read_stack_count(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct stack_facts stacks = {.event = clickhouse_take_name(row, &facts->strings)};
    stacks.method = cursor_u8(row);
    stacks.ending = cursor_u8(row);
    stacks.count = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->stacks, stacks);
}

static void read_binary_state(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct state_facts binaries = {.state = clickhouse_take_name(row, &facts->strings)};
    binaries.count = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->binary_states, binaries);
}

static bool get_status_facts(struct source *source, int64_t losses_since,
                             struct status_facts *facts, struct error *err)
{
    struct clickhouse *client = client_of(source);
    /* `latest` is a tuple, whose members are listed in the view _merged_hosts. Schema 1 lacks
     * running_seen, so last_seen stands in for it. */
    clickhouse_select(client, read_host, facts,
                      "SELECT host, latest.1, latest.2, latest.3, latest.4, latest.5, is_imported, "
                      "latest.7, %s, all_sampled, all_lost, latest.8 FROM _merged_hosts",
                      ((struct clickhouse_source *)source)->schema >= 2 ? "latest.11" : "latest.7");
    if (((struct clickhouse_source *)source)->schema >= 2)
        clickhouse_select(client, read_runtime, facts,
                          "SELECT host, name, raw_version, raw_path, latest FROM _merged_runtimes");
    /* losses_since may be INT64_MIN, so it is clamped before 1 is subtracted. */
    clickhouse_select(client, read_loss, facts,
                      "SELECT host, event, reason, sum(count), max(time) FROM _losses "
                      "WHERE time > %" PRId64 " AND " IS_NOT_VOIDED " GROUP BY host, event, reason",
                      MAX(losses_since, -INT64_MAX / 2) - 1);
    clickhouse_select(client, read_stack_count, facts,
                      "SELECT event, method, ending, sum(stack_count) "
                      "FROM (SELECT event, stack_id AS id, sum(count) AS stack_count FROM _samples "
                      "WHERE " IS_NOT_VOIDED " GROUP BY event, id) AS sums "
                      "ANY LEFT JOIN (SELECT id, method, ending FROM _stacks) AS walked USING (id) "
                      "GROUP BY event, method, ending");
    clickhouse_select(client, read_binary_state, facts,
                      "SELECT best.2 AS state, count() FROM _merged_binaries GROUP BY state");
    facts->has_anonymous_code =
        clickhouse_number(client,
                          "SELECT count() FROM (SELECT 1 FROM `%s`._locations WHERE kind = %d "
                          "LIMIT 1)",
                          client->database, CODE_ANONYMOUS);
    return clickhouse_check(client, err);
}

/* Reports no pending work, because only the collectors know what they have not sent yet. */
static bool get_pending(struct source *source, struct pending_work *pending, struct error *err)
{
    (void)source, (void)err;
    *pending = (struct pending_work){0};
    return true;
}

static void read_binary(void *context, struct cursor *row)
{
    struct binary_list *list = context;
    struct binary_facts binary = {.build_id = clickhouse_take_name(row, &list->strings)};
    binary.name = clickhouse_take_name(row, &list->strings);
    binary.state = clickhouse_take_name(row, &list->strings);
    binary.origin = clickhouse_take_name(row, &list->strings);
    binary.last_error = clickhouse_take_name(row, &list->strings);
    binary.path = clickhouse_take_name(row, &list->strings);
    binary.bytes = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(list->binaries, binary);
}

static void read_paths(void *context, struct cursor *row)
{
    struct binary_list *list = context;
    struct path_facts paths = {.build_id = clickhouse_take_name(row, &list->strings)};
    paths.paths = clickhouse_take_name(row, &list->strings);
    if (!row->failed)
        ARRAY_PUSH(list->paths, paths);
}

static void read_distribution(void *context, struct cursor *row)
{
    struct binary_list *list = context;
    struct distribution_facts distribution = {.host = clickhouse_take_name(row, &list->strings)};
    distribution.id = clickhouse_take_name(row, &list->strings);
    if (!row->failed)
        ARRAY_PUSH(list->distributions, distribution);
}

static bool get_binary_list(struct source *source, struct binary_list *list, struct error *err)
{
    /* RowBinary writes the members of the tuple `best` one after another. */
    clickhouse_select(client_of(source), read_binary, list,
                      "SELECT build_id, best FROM _merged_binaries");
    if (((struct clickhouse_source *)source)->schema >= 2) {
        clickhouse_select(client_of(source), read_paths, list,
                          "SELECT DISTINCT build_id, concat(other_paths, path) FROM _binaries");
        clickhouse_select(client_of(source), read_distribution, list,
                          "SELECT host, argMax(distribution, version) FROM _hosts "
                          "WHERE distribution != '' GROUP BY host");
    }
    return clickhouse_check(client_of(source), err);
}

static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    return clickhouse_run_sql(client_of(source), request, renderer, err);
}

static bool take_snapshot(struct source *source, struct snapshot *snapshot, struct error *err)
{
    bool has_schema_2 = ((struct clickhouse_source *)source)->schema >= 2;
    clickhouse_take_snapshot(client_of(source), has_schema_2, snapshot);
    return clickhouse_check(client_of(source), err);
}

static bool check_snapshot(struct source *source, const struct filter *filter, struct error *err)
{
    bool is_intact = clickhouse_has_snapshot(client_of(source), filter->snapshot);
    return clickhouse_check(client_of(source), err) && (is_intact || snapshot_fail_changed(err));
}

struct source *clickhouse_source_create(const struct clickhouse_address *address, struct error *err)
{
    static const struct source_methods methods = {
        .destroy = destroy,
        .load = get_profile,
        .values = get_values,
        .span = get_span,
        .status_facts = get_status_facts,
        .pending = get_pending,
        .binary_list = get_binary_list,
        .sql = run_sql,
        .spans = get_spans,
        .take_snapshot = take_snapshot,
        .check_snapshot = check_snapshot,
    };
    OWNED(source) source = &NEW(struct clickhouse_source)->base;
    source->methods = &methods;
    struct clickhouse *client = client_of(source);
    if (!clickhouse_init(client, address, err))
        return NULL;
    client->stops_interrupted_queries = true;
    clickhouse_pin_settings(client, CLICKHOUSE_READING);
    SCOPED(tables_layout) layout = {0};
    tables_read_layout(client, &layout);
    ((struct clickhouse_source *)source)->schema = layout.schema;
    if (layout.schema == 0)
        clickhouse_fail(client, 0,
                        "it has no farstack tables in the database %s that the user %s can see; "
                        "start a collector with --clickhouse, or check the user's grants",
                        client->database, client->credentials.user);
    if (!client->failed && layout.schema >= 2 && *layout.cluster)
        clickhouse_check_node_settings(client, CLICKHOUSE_READING);
    return clickhouse_check(client, err) ? TAKE(source) : NULL;
}
