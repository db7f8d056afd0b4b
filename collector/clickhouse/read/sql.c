/* A query runs with readonly=1. Besides refusing writes, that keeps it from changing the settings
 * that limit it, and from reaching files and other servers through table functions.
 *
 * A user whose profile has readonly=2 cannot change `readonly`, not even to the stricter value.
 * ClickHouse then refuses writes to tables, and check_statement refuses the rest. A user with
 * readonly=1 cannot change any setting, and so cannot be given limits. */
#include "collector/clickhouse/read/sql.h"

#include <errno.h>

enum {
    RESTRICTED_SQL_BYTES = 32 * MIB,
    RESTRICTED_SQL_S = 300,
    CODE_UNKNOWN_FUNCTION = 46,
};

/* Adds a cell for a 64-bit integer, which the JSON holds as a string. Above INT64_MAX it is
 * text. */
static void add_integer(struct table *table, const char *digits)
{
    errno = 0;
    long long value = strtoll(digits, NULL, 10);
    if (errno)
        table_add_text(table, digits);
    else
        table_add_integer(table, value);
}

static void add_cell(struct table *table, const json_t *value, const char *type)
{
    type = text_after(type, "Nullable(") ?: type;
    if (!value || json_is_null(value)) {
        table_add_null(table);
    } else if (json_is_number(value) && (json_is_real(value) || text_starts_with(type, "Float"))) {
        table_add_real(table, json_number_value(value));
    } else if (json_is_integer(value)) {
        table_add_integer(table, json_integer_value(value));
    } else if (json_is_string(value) &&
               (text_starts_with(type, "Int") || text_starts_with(type, "UInt"))) {
        add_integer(table, json_string_value(value));
    } else if (json_is_string(value)) {
        table_add_text_n(table, json_string_value(value), json_string_length(value));
    } else {
        AUTO_FREE char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);
        table_add_text(table, text ? text : "");
    }
}

static const char *column_property(const json_t *columns, size_t index, const char *key)
{
    return json_string_value(json_object_get(json_array_get(columns, index), key)) ?: "";
}

static void parse_result(struct clickhouse *client, struct buffer *text, size_t limit,
                         struct table *table)
{
    json_error_t error;
    json_auto_t *result = json_loadb(buffer_string(text), text->size, JSON_ALLOW_NUL, &error);
    /* Integers come without quotes only to a user with readonly=1. */
    if (!result && json_error_code(&error) == json_error_numeric_overflow)
        clickhouse_fail(client, 0, "an integer of the result exceeds 2^63 - 1; use toString on it");
    const json_t *columns = json_object_get(result, "meta");
    const json_t *rows = json_object_get(result, "data");
    if (!columns || (json_array_size(rows) > 0 && !json_is_array(json_array_get(rows, 0)))) {
        clickhouse_fail(client, 0, "the result is no table; give one SELECT, without a FORMAT");
        return;
    }
    for (size_t i = 0; i < json_array_size(columns); i++)
        sql_result_add_column(table, column_property(columns, i, "name"));
    for (size_t row = 0; row < json_array_size(rows) && (!limit || row < limit); row++)
        for (size_t i = 0; i < table->columns.count; i++)
            add_cell(table, json_array_get(json_array_get(rows, row), i),
                     column_property(columns, i, "type"));
}

/* Fails unless readonly=1 would allow the statement. The server first writes it in its normal form,
 * which has no comments and one way to quote, and each quoted text is then replaced with a `?`.
 * `eval` would run such a text. `format` reads only its arguments, and is also a plain function. */
static void check_statement(struct clickhouse *client, const struct sql_request *request)
{
    AUTO_FREE char *statement = sql_copy_literal(request->text);
    AUTO_FREE char *quoted = sql_copy_literal("'(?:[^'\\\\]|\\\\.)*'|`(?:[^`\\\\]|\\\\.)*`");
    bool only_reads = clickhouse_number(
        client,
        "WITH replaceRegexpAll(formatQuerySingleLine(%s), %s, '?') AS words, "
        "extractAll(lower(words), '([?a-z0-9_]+)[(]') AS called "
        "SELECT toUInt64(match(words, '^[(]*(SELECT|WITH|SHOW|DESCRIBE|EXISTS|EXPLAIN) ') "
        "AND NOT match(words, '\\\\b(SETTINGS|INSERT) ') AND NOT hasAny(called, ['?', 'eval']) "
        "AND countIf(NOT allow_readonly AND name != 'format' AND has(called, lower(name))) = 0) "
        "FROM system.table_functions",
        statement, quoted);
    if (client->failed &&
        (client->code == CODE_UNKNOWN_FUNCTION || client->code == CLICKHOUSE_UNKNOWN_IDENTIFIER)) {
        /* The server is too old for this. Whoever has the password could run the statement anyway.
         */
        client->failed = false;
        if (request->is_restricted)
            clickhouse_fail(client, 0,
                            "it is too old for farstack serve to limit the queries of a user with "
                            "readonly=2; give that user readonly=0");
    } else if (!only_reads) {
        clickhouse_fail(client, CLICKHOUSE_READONLY, "the statement does not only read");
    }
}

/* The columns of a user's query can have any type, so its result is fetched as JSON. */
static void append_settings(struct buffer *settings, int readonly, bool is_restricted)
{
    buffer_append_string(settings, "&default_format=JSONCompact");
    if (readonly != 1)
        buffer_append_string(settings, "&output_format_json_quote_64bit_integers=1");
    if (is_restricted)
        buffer_printf(settings, "&max_result_rows=%d&max_result_bytes=%d&max_execution_time=%d",
                      RESTRICTED_SQL_ROWS, RESTRICTED_SQL_BYTES, RESTRICTED_SQL_S);
    if (readonly == 0)
        buffer_append_string(settings, "&readonly=1");
}

bool clickhouse_run_sql(struct clickhouse *client, const struct sql_request *request,
                        struct renderer *renderer, struct error *err)
{
    if (!request->text[strspn(request->text, " \t\r\n;")])
        return error_set(err, ERROR_USAGE, "the query is empty; try 'SELECT * FROM hosts'");
    if (request->is_restricted && client->readonly == 1)
        return error_set(err, ERROR_INPUT,
                         "farstack serve cannot limit the queries of the ClickHouse user %s, "
                         "because its profile has readonly=1; give it readonly=2",
                         client->credentials.user);
    /* max_result_bytes limits the size in the server's memory, and the JSON can be far larger. */
    if (request->is_restricted)
        client->max_output_bytes = RESTRICTED_SQL_BYTES;
    if (client->readonly == 2)
        check_statement(client, request);
    SCOPED_BUFFER settings = {0};
    append_settings(&settings, client->readonly, request->is_restricted);
    SCOPED_BUFFER text = {0};
    clickhouse_run(client, &(struct clickhouse_request){request->text, buffer_string(&settings),
                                                        .output = &text});
    SCOPED(table) table = {0};
    parse_result(client, &text, request->limit, &table);
    buffer_deinit(&text);
    if (clickhouse_check(client, err)) {
        render_table(renderer, &table);
        return true;
    }
    if (client->code == CLICKHOUSE_READONLY)
        return error_set(err, ERROR_INPUT, "SQL is read-only here; use SELECT on the views");
    if (client->code != 0) /* The server was reached, and it rejected the query. */
        err->kind = ERROR_INPUT;
    return false;
}
