#include "collector/clickhouse/source.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/load.h"
#include "collector/clickhouse/read/user_sql.h"

enum {
    MAX_LOAD_ATTEMPTS = 5
};

struct clickhouse_source {
    struct source base;
    struct clickhouse client;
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

/* A profile takes several queries, and ClickHouse has no snapshot that spans them. Samples that
 * arrive in between do no harm. But if a collector voids an insert and repeats it in between, its
 * samples could count twice, so the profile is then loaded again. */
static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    struct clickhouse *client = client_of(source);
    uint64_t voided = count_voided(client);
    for (int attempt = 0; attempt < MAX_LOAD_ATTEMPTS; attempt++) {
        uint64_t voided_before = voided;
        profile_reset(profile, profile->event);
        clickhouse_load_profile(client, request, profile);
        voided = count_voided(client);
        if (voided == voided_before || client->failed)
            return clickhouse_check(client, err);
    }
    clickhouse_fail(client, 0, "collectors keep sending the same samples again; see their logs");
    return clickhouse_check(client, err);
}

/* Reads a string from a row into a set, and returns the set's copy. */
static const char *take_string(struct cursor *row, struct names *strings)
{
    SCOPED_BUFFER scratch = {0};
    struct cursor text = row_take_text(row);
    return row->failed ? "" : names_copy(strings, row_text(text, &scratch));
}

static void read_value(void *values, struct cursor *row)
{
    take_string(row, values);
}

static bool get_values(struct source *source, unsigned kind, struct names *values,
                       struct error *err)
{
    static const char *const queries[VALUES_KIND_COUNT] = {
        [FIELD_HOST] = "SELECT DISTINCT host FROM _hosts ORDER BY host",
        [FIELD_SERVICE] = "SELECT DISTINCT service FROM _series ORDER BY service",
        [FIELD_CONTAINER] = "SELECT DISTINCT container FROM _series ORDER BY container",
        [FIELD_COMM] = "SELECT DISTINCT comm FROM _series ORDER BY comm",
        [FIELD_THREAD] = "SELECT DISTINCT thread FROM _series ORDER BY thread",
        [FIELD_PID] = "SELECT toString(pid) FROM _series WHERE pid >= 0 GROUP BY pid ORDER BY pid",
        [FIELD_STATE] = "SELECT DISTINCT state FROM _series ORDER BY state",
        [VALUES_OF_EVENTS] = "SELECT DISTINCT event FROM _series ORDER BY event",
        [VALUES_OF_LABELS] = ("SELECT DISTINCT concat(k, '=', v) AS pair FROM _series "
                              "ARRAY JOIN label_keys AS k, label_values AS v ORDER BY pair"),
    };
    clickhouse_select(client_of(source), read_value, values, "%s", queries[kind]);
    return clickhouse_check(client_of(source), err);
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

/* `latest` is a tuple, whose members are listed in the view _merged_hosts. */
#define HOSTS_SQL                                                                            \
    "SELECT host, latest.1, latest.2, latest.3, latest.4, latest.5, is_imported, latest.7, " \
    "all_sampled, all_lost, latest.8 FROM _merged_hosts"

static void read_host(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct host_facts host = {0};
    host.name = take_string(row, &facts->strings);
    host.arch = take_string(row, &facts->strings);
    host.kernel = take_string(row, &facts->strings);
    host.cpu_model = take_string(row, &facts->strings);
    host.agent_version = take_string(row, &facts->strings);
    host.cpus = (int64_t)cursor_u64(row);
    host.is_imported = cursor_u64(row) != 0;
    host.last_seen = (int64_t)cursor_u64(row);
    host.sampled = (int64_t)cursor_u64(row);
    host.lost = (int64_t)cursor_u64(row);
    host.clock_skew_s = (double)(int64_t)cursor_u64(row) / 1000;
    if (!row->failed)
        ARRAY_PUSH(facts->hosts, host);
}

#define LOSSES_SQL                                                                         \
    "SELECT host, event, reason, sum(count), max(time) FROM _losses WHERE time > %" PRId64 \
    " AND " IS_NOT_VOIDED " GROUP BY host, event, reason"

static void read_loss(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct loss_facts loss = {0};
    loss.host = take_string(row, &facts->strings);
    loss.event = take_string(row, &facts->strings);
    loss.reason = take_string(row, &facts->strings);
    loss.count = (int64_t)cursor_u64(row);
    loss.last_time = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->losses, loss);
}

#define STACK_COUNTS_SQL                                                           \
    "SELECT event, method, ending, sum(stack_count) "                              \
    "FROM (SELECT event, stack_id AS id, sum(count) AS stack_count FROM _samples " \
    "WHERE " IS_NOT_VOIDED " GROUP BY event, id) AS sums "                         \
    "ANY LEFT JOIN (SELECT id, method, ending FROM _stacks) AS walked USING (id) " \
    "GROUP BY event, method, ending"

static void read_stack_count(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct stack_facts stacks = {0};
    stacks.event = take_string(row, &facts->strings);
    stacks.method = cursor_u8(row);
    stacks.ending = cursor_u8(row);
    stacks.count = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->stacks, stacks);
}

static void read_binary_state(void *context, struct cursor *row)
{
    struct status_facts *facts = context;
    struct state_facts binaries = {0};
    binaries.state = take_string(row, &facts->strings);
    binaries.count = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(facts->binary_states, binaries);
}

static bool get_status_facts(struct source *source, int64_t losses_since,
                             struct status_facts *facts, struct error *err)
{
    struct clickhouse *client = client_of(source);
    clickhouse_select(client, read_host, facts, HOSTS_SQL);
    /* losses_since may be INT64_MIN, so it is clamped before 1 is subtracted. */
    clickhouse_select(client, read_loss, facts, LOSSES_SQL, MAX(losses_since, -INT64_MAX / 2) - 1);
    clickhouse_select(client, read_stack_count, facts, STACK_COUNTS_SQL);
    clickhouse_select(client, read_binary_state, facts,
                      "SELECT best.2 AS state, count() FROM _merged_binaries GROUP BY state");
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
    struct binary_facts binary = {0};
    binary.build_id = take_string(row, &list->strings);
    binary.name = take_string(row, &list->strings);
    binary.state = take_string(row, &list->strings);
    binary.origin = take_string(row, &list->strings);
    binary.last_error = take_string(row, &list->strings);
    binary.path = take_string(row, &list->strings);
    binary.bytes = (int64_t)cursor_u64(row);
    if (!row->failed)
        ARRAY_PUSH(list->binaries, binary);
}

static bool get_binary_list(struct source *source, struct binary_list *list, struct error *err)
{
    /* RowBinary writes the members of the tuple `best` one after another. */
    clickhouse_select(client_of(source), read_binary, list,
                      "SELECT build_id, best FROM _merged_binaries");
    return clickhouse_check(client_of(source), err);
}

static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    return clickhouse_run_user_sql(client_of(source), request, renderer, err);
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
    };
    OWNED(source) source = &NEW(struct clickhouse_source)->base;
    source->methods = &methods;
    struct clickhouse *client = client_of(source);
    if (!clickhouse_init(client, address, err))
        return NULL;
    tables_check_schema(client);
    if (!clickhouse_number(
            client,
            "SELECT count() FROM system.tables WHERE database = '%s' AND name = '_schema_1'",
            client->database)) {
        AUTO_FREE char *message = string_format(
            "it has no farstack tables in the database %s; start a collector with --clickhouse",
            client->database);
        clickhouse_fail(client, 0, message);
    }
    return clickhouse_check(client, err) ? TAKE(source) : NULL;
}
