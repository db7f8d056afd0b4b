/* A query runs with readonly=1. Besides refusing writes, that keeps it from changing the settings
 * that limit it, and from reaching files and other servers through table functions.
 *
 * A user whose profile has readonly=2 cannot change `readonly`, not even to the stricter value.
 * ClickHouse then refuses writes to tables, and check_statement refuses the rest. A user with
 * readonly=1 cannot change any setting, and so cannot be given limits. */
#include "collector/clickhouse/read/sql.h"

#include <errno.h>

#include "collector/profile/sql_result.h"
#include "collector/profile/sql_text.h"

enum {
    RESTRICTED_SQL_BYTES = 32 * MIB,
    LARGE_SQL_BYTES = 256 * MIB, /* The limit for a result that is sorted, or wanted whole. */
    RESTRICTED_SQL_S = 300,
    CODE_NO_SUCH_COLUMN = 16,
    CODE_UNKNOWN_FUNCTION = 46,
    CODE_UNKNOWN_TABLE = 60,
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

/* A result in the format JSONCompact is {"meta": COLUMNS, "data": [ROW, ...], ...}. It is parsed
 * one row at a time, which takes little memory, and works when only its start has been fetched. */
struct json_reader {
    const char *at, *end;
    bool has_overflowed;
};

/* Skips the text, and the white space and commas before it. Returns false if something else is
 * next. */
static bool read_text(struct json_reader *reader, const char *text)
{
    reader->at += strspn(reader->at, " \t\r\n,");
    const char *rest = text_after(reader->at, text);
    reader->at = rest ?: reader->at;
    return rest != NULL;
}

/* Returns NULL unless a whole array is next. */
static json_t *read_array(struct json_reader *reader)
{
    read_text(reader, "");
    if (*reader->at != '[')
        return NULL;
    json_error_t error;
    json_t *array = json_loadb(reader->at, (size_t)(reader->end - reader->at),
                               JSON_ALLOW_NUL | JSON_DISABLE_EOF_CHECK, &error);
    if (array)
        reader->at += error.position;
    else
        reader->has_overflowed = json_error_code(&error) == json_error_numeric_overflow;
    return array;
}

/* Returns the columns, and leaves the reader at the first row. Returns NULL for another format. */
static json_t *read_columns(struct json_reader *reader)
{
    if (!read_text(reader, "{") || !read_text(reader, "\"meta\":"))
        return NULL;
    json_auto_t *columns = read_array(reader);
    bool has_rows = read_text(reader, "\"data\":") && read_text(reader, "[");
    return has_rows && json_array_size(columns) > 0 ? TAKE(columns) : NULL;
}

static bool fail_to_read(struct clickhouse *client, const struct json_reader *reader,
                         struct error *err)
{
    /* Integers come without quotes only to a user with readonly=1. */
    if (reader->has_overflowed)
        clickhouse_fail(client, 0, "an integer of the result exceeds 2^63 - 1; use toString on it");
    else
        clickhouse_fail(client, 0, "the result is no table; give a SELECT without a FORMAT");
    clickhouse_check(client, err);
    err->kind = ERROR_INPUT;
    return false;
}

/* `is_partial` says that the text is only the start of the result. */
static bool read_result(struct clickhouse *client, struct buffer *text, bool is_partial,
                        struct sql_result *result, struct error *err)
{
    const char *start = buffer_string(text);
    struct json_reader reader = {start, start + text->size};
    json_auto_t *columns = read_columns(&reader);
    if (!columns)
        return fail_to_read(client, &reader, err);
    for (size_t i = 0; i < json_array_size(columns); i++)
        sql_result_add_column(&result->table, column_property(columns, i, "name"));
    if (!sql_result_begin(result, err))
        return false;
    while (sql_result_wants_row(result) && !read_text(&reader, "]")) {
        json_auto_t *row = read_array(&reader);
        if (!row && is_partial && !reader.has_overflowed) {
            result->table.is_cut = true;
            break;
        }
        if (!row)
            return fail_to_read(client, &reader, err);
        for (size_t i = 0; i < json_array_size(columns); i++)
            add_cell(&result->table, json_array_get(row, i), column_property(columns, i, "type"));
        if (!sql_result_end_row(result, err))
            return false;
    }
    return sql_result_end(result, err);
}

/* Fails unless readonly=1 would allow the statement. The server first writes it in its normal form,
 * which has no comments and one way to quote, and each quoted text is then replaced with a `?`.
 * `eval` would run such a text. `format` reads only its arguments, and is also a plain function. */
static void check_statement(struct clickhouse *client, const char *text, bool is_restricted)
{
    AUTO_FREE char *statement = sql_copy_literal(text);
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
        if (is_restricted)
            clickhouse_fail(client, 0,
                            "it is too old for farstack serve to limit the queries of a user with "
                            "readonly=2; give that user readonly=0");
    } else if (!only_reads) {
        clickhouse_fail(client, CLICKHOUSE_READONLY, "the statement does not only read");
    }
}

/* A preview stops fetching once it has enough, unless it must sort all rows first. */
static bool may_stop_early(const struct sql_request *request)
{
    return request->choices.is_preview && !request->choices.order_column;
}

/* A streamed query that fails midway still has the status 200. Its error follows the rows, either
 * as plain text or as the member "exception". Only a whole result has the member "rows", and text
 * in a row cannot be mistaken for that, because its line breaks are escaped. */
static void check_streamed_result(struct clickhouse *client, struct buffer *text)
{
    const char *at = buffer_string(text), *error = NULL;
    if (!client->failed && strstr(at, "\n\t\"rows\":") && !strstr(at, "\n\t\"exception\":"))
        return;
    for (; (at = strstr(at, "Code: ")); at++)
        error = at;
    if (!error || !strstr(error, EXCEPTION_PREFIX))
        return;
    client->failed = false;
    clickhouse_fail(client, (int)strtol(error + strlen("Code: "), NULL, 10), "%s", error);
}

/* Appends the result to `text`. The columns of a user's query can have any type, so it is JSON. */
static void fetch_result(struct clickhouse *client, const struct sql_request *request,
                         const char *statement, struct buffer *text)
{
    const struct sql_choices *choices = &request->choices;
    bool is_large = choices->wants_all_rows || choices->is_preview || choices->order_column;
    SCOPED_BUFFER settings = {0};
    buffer_append_string(&settings, "&default_format=JSONCompact");
    if (client->readonly != 1)
        buffer_append_string(&settings, "&output_format_json_quote_64bit_integers=1");
    if (request->is_restricted)
        buffer_printf(&settings, "&max_execution_time=%d", RESTRICTED_SQL_S);
    if (request->is_restricted && !is_large)
        buffer_printf(&settings, "&max_result_rows=%d&max_result_bytes=%d", RESTRICTED_SQL_ROWS,
                      RESTRICTED_SQL_BYTES);
    else if (request->is_restricted && !may_stop_early(request))
        buffer_printf(&settings, "&max_result_bytes=%d", LARGE_SQL_BYTES);
    if (client->readonly == 0)
        buffer_append_string(&settings, "&readonly=1");

    /* max_result_bytes limits the size in the server's memory, and the JSON can be far larger. */
    size_t usual_max_bytes = client->max_output_bytes;
    if (may_stop_early(request))
        client->max_output_bytes = sql_result_preview_bytes();
    else if (request->is_restricted)
        client->max_output_bytes = is_large ? LARGE_SQL_BYTES : RESTRICTED_SQL_BYTES;
    clickhouse_run(client,
                   &(struct clickhouse_request){statement, buffer_string(&settings), .output = text,
                                                .is_streamed = may_stop_early(request)});
    client->max_output_bytes = usual_max_bytes;
}

static void read_catalog_row(void *catalog, struct cursor *row)
{
    SCOPED_BUFFER table = {0};
    SCOPED_BUFFER column = {0};
    row_text(row_take_text(row), &table);
    row_text(row_take_text(row), &column);
    if (!row->failed)
        sql_catalog_add(catalog, buffer_string(&table), buffer_string(&column));
}

/* Turns the client's failure into an error. If it is about a name, lists the names that there are.
 */
static bool describe_failure(struct clickhouse *client, const char *statement, struct error *err)
{
    int code = client->code;
    clickhouse_check(client, err);
    if (code == CLICKHOUSE_READONLY)
        return error_set(err, ERROR_INPUT, "SQL is read-only here; use SELECT on the views");
    if (code != 0) /* The server was reached, and it rejected the query. */
        err->kind = ERROR_INPUT;
    if (code != CODE_UNKNOWN_TABLE && code != CLICKHOUSE_UNKNOWN_IDENTIFIER &&
        code != CODE_NO_SUCH_COLUMN)
        return false;
    SCOPED(sql_catalog) catalog = {0};
    clickhouse_select(client, read_catalog_row, &catalog,
                      "SELECT table, name FROM system.columns WHERE database = currentDatabase()");
    client->failed = false; /* The error is useful without the list too. */
    if (code == CODE_UNKNOWN_TABLE)
        sql_catalog_list_views(&catalog, err);
    else
        sql_catalog_list_columns(&catalog, statement, SQL_CLICKHOUSE, err);
    return false;
}

static bool run_statement(struct clickhouse *client, const char *statement,
                          struct sql_result *result, struct error *err)
{
    const struct sql_request *request = result->request;
    if (client->readonly == 2)
        check_statement(client, statement, request->is_restricted);
    SCOPED_BUFFER text = {0};
    fetch_result(client, request, statement, &text);
    bool is_partial = may_stop_early(request) && text.size > sql_result_preview_bytes();
    if (is_partial)
        client->failed = false;
    else if (may_stop_early(request))
        check_streamed_result(client, &text);
    if (client->failed)
        return describe_failure(client, statement, err);
    return read_result(client, &text, is_partial, result, err);
}

bool clickhouse_run_sql(struct clickhouse *client, const struct sql_request *request,
                        struct renderer *renderer, struct error *err)
{
    if (request->is_restricted && client->readonly == 1)
        return error_set(err, ERROR_INPUT,
                         "farstack serve cannot limit the queries of the ClickHouse user %s, "
                         "because its profile has readonly=1; give it readonly=2",
                         client->credentials.user);
    SCOPED(sql_result) result = {request, renderer};
    for (const char *text = request->text;;) {
        AUTO_FREE char *statement = sql_copy_statement(&text, SQL_CLICKHOUSE);
        if (!statement)
            return sql_result_finish(&result, err);
        if (sql_result_next_statement(&result) && !run_statement(client, statement, &result, err))
            return sql_result_blame_statement(&result, err);
    }
}
