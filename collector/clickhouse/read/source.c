#include "collector/clickhouse/source.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"
#include "collector/clickhouse/read/conditions.h"
#include "collector/clickhouse/read/load.h"
#include "collector/clickhouse/read/table.h"

#define METHOD_NAME "['none', 'dwarf', 'fp', 'lbr'][method + 1]"

enum {
    MAX_LOADS = 5,
    RESTRICTED_SQL_BYTES = 32 * MIB,
    RESTRICTED_SQL_S = 300,
    CODE_READONLY = 164,
};

struct fleet_source {
    struct source base;
    struct clickhouse client;
};

static struct clickhouse *client_of(struct source *source)
{
    return &((struct fleet_source *)source)->client;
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

/* There is no snapshot over several queries. Samples that arrive meanwhile do no harm, but a
 * sending that is voided and repeated meanwhile could count twice. */
static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    struct clickhouse *client = client_of(source);
    uint64_t before, after = count_voided(client);
    int loads = 0;
    do {
        profile_reset(profile, profile->event);
        fleet_load(client, request, profile);
        before = after;
        after = count_voided(client);
    } while (before != after && !client->failed && ++loads < MAX_LOADS);
    if (loads == MAX_LOADS)
        clickhouse_fail(client, 0,
                        "collectors keep sending the same samples again; see their logs");
    return clickhouse_check(client, err);
}

static void read_value(void *values, struct cursor *row)
{
    SCOPED_BUFFER room = {0};
    struct cursor text = row_take_text(row);
    if (!row->failed)
        names_intern(values, row_text(text, &room));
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
    clickhouse_run(
        client_of(source),
        &(struct clickhouse_request){queries[kind], .read_row = read_value, .context = values});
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
    clickhouse_run(client_of(source),
                   &(struct clickhouse_request){
                       "SELECT min(time), max(time + duration) FROM _coverage WHERE " IS_NOT_VOID
                       " HAVING sum(sampled) > 0",
                       .read_row = read_span, .context = span});
    *start = span[0];
    *end = span[1];
    return clickhouse_check(client_of(source), err);
}

/* Takes over the SQL. */
static void fill_section(struct clickhouse *client, struct status *status,
                         enum status_section section, char *sql)
{
    fleet_table_select(client, sql, NULL, 0, &status->sections[section]);
    free(sql);
}

static char *format_stacks_sql(void)
{
    SCOPED_BUFFER endings = {0};
    for (size_t i = 0; i < ENDING_COUNT; i++)
        buffer_printf(&endings, "%s'%s'", i ? ", " : "", profile_ending_names[i]);
    return string_format(
        "SELECT event, kind.1 AS method_name, kind.2 AS ending_name, kind.3 AS samples, "
        "100 * samples / whole "
        "FROM (SELECT event, sum(n) AS whole, "
        "groupArray((" METHOD_NAME ", [%s][ending + 1], n)) AS kinds "
        "FROM (SELECT event, method, ending, sum(stack_count) AS n "
        "FROM (SELECT event, stack_id AS id, sum(count) AS stack_count FROM _samples "
        "WHERE " IS_NOT_VOID " GROUP BY event, id) AS sums "
        "ANY LEFT JOIN (SELECT id, method, ending FROM _stacks) AS walked USING (id) "
        "GROUP BY event, method, ending) GROUP BY event) "
        "ARRAY JOIN kinds AS kind ORDER BY event, samples DESC, method_name, ending_name",
        buffer_string(&endings));
}

static bool get_status(struct source *source, const struct status_request *request,
                       struct status *status, struct error *err)
{
    struct clickhouse *client = client_of(source);
    status_add_columns(status);
    fill_section(
        client, status, STATUS_HOSTS,
        string_format("SELECT host, multiIf(is_imported = 1, 'imported', latest.7 < %" PRId64
                      ", 'silent', 'ok'), "
                      "latest.7, all_sampled, all_lost, latest.8 / 1000, nullIf(latest.1, ''), "
                      "nullIf(latest.5, 0), nullIf(latest.2, ''), nullIf(latest.3, ''), "
                      "nullIf(latest.4, '') FROM _merged_hosts ORDER BY host",
                      request->silent_before));
    fill_section(
        client, status, STATUS_LOSSES,
        string_format("SELECT host, event, reason, sum(count) AS lost, max(time) FROM _losses "
                      "WHERE time > %" PRId64 " AND " IS_NOT_VOID " GROUP BY host, event, reason "
                      "ORDER BY lost DESC, host, event, reason",
                      MAX(request->losses_since, -INT64_MAX / 2) - 1));
    fill_section(client, status, STATUS_STACKS, format_stacks_sql());
    fill_section(
        client, status, STATUS_BINARIES,
        string_copy(
            "SELECT best.2 AS state, count() FROM _merged_binaries GROUP BY state ORDER BY state"));
    return clickhouse_check(client, err);
}

/* What collectors have yet to send is known only to them. */
static bool get_pending(struct source *source, struct pending_work *pending, struct error *err)
{
    (void)source, (void)err;
    *pending = (struct pending_work){0};
    return true;
}

static bool get_binaries(struct source *source, struct table *table, struct error *err)
{
    fleet_table_select(
        client_of(source),
        "SELECT nullIf(best.1, '') AS name, best.2 AS state, build_id, "
        "nullIf(best.3, '') AS origin, nullIf(best.4, '') AS last_error, "
        "nullIf(best.5, '') AS path, nullIf(best.6, 0) AS bytes FROM _merged_binaries "
        "ORDER BY best.1 = '', best.1, build_id",
        NULL, 0, table);
    return clickhouse_check(client_of(source), err);
}

/* readonly=1 also keeps a query from changing its limits, and from reaching other servers and files
 * through table functions. */
static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    struct clickhouse *client = client_of(source);
    if (!request->text[strspn(request->text, " \t\r\n;")])
        return error_set(err, ERROR_USAGE, "the query is empty; try 'SELECT * FROM hosts'");
    AUTO_FREE char *settings =
        request->is_restricted
            ? string_format(
                  "&max_result_rows=%d&max_result_bytes=%d&max_execution_time=%d&readonly=1",
                  RESTRICTED_SQL_ROWS, RESTRICTED_SQL_BYTES, RESTRICTED_SQL_S)
            : string_copy("&readonly=1");
    if (request->is_restricted) /* The server counts bytes in memory, which can be far fewer. */
        client->max_output_bytes = RESTRICTED_SQL_BYTES;
    SCOPED(table) table = {0};
    fleet_table_select(client, request->text, settings, request->limit, &table);
    if (clickhouse_check(client, err)) {
        render_table(renderer, &table);
        return true;
    }
    if (client->code == CODE_READONLY)
        return error_set(err, ERROR_INPUT, "SQL is read-only here; use SELECT on the views");
    err->kind = client->code ? ERROR_INPUT : err->kind;
    return false;
}

struct source *clickhouse_source_create(const struct clickhouse_address *address, struct error *err)
{
    static const struct source_methods methods = {
        destroy, get_profile, get_values, get_span, get_status, get_pending, get_binaries, run_sql,
    };
    struct fleet_source *fleet = NEW(struct fleet_source);
    fleet->base.methods = &methods;
    OWNED(source) source = &fleet->base;
    struct clickhouse *client = &fleet->client;
    if (!clickhouse_init(client, address, err))
        return NULL;
    tables_check_schema(client);
    if (!clickhouse_number(
            client,
            "SELECT count() FROM system.tables WHERE database = '%s' AND name = '_schema_1'",
            client->database)) {
        AUTO_FREE char *complaint = string_format(
            "it has no farstack tables in the database %s; start a collector with --clickhouse",
            client->database);
        clickhouse_fail(client, 0, complaint);
    }
    return clickhouse_check(client, err) ? TAKE(source) : NULL;
}
