/* The columns of a user's query can have any type, so its result is fetched as JSON and not as
 * RowBinary. */
#include "collector/clickhouse/read/user_sql.h"

#include <errno.h>
#include <jansson.h>

#include "shared/base/text.h"

enum {
    RESTRICTED_SQL_BYTES = 32 * MIB,
    RESTRICTED_SQL_S = 300,
    CODE_READONLY = 164,
};

/* 64-bit integers arrive as strings. A UInt64 that is too large for a cell is kept as text. */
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
    if (text_starts_with(type, "Nullable("))
        type += strlen("Nullable(");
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
    const char *value = json_string_value(json_object_get(json_array_get(columns, index), key));
    return value ? value : "";
}

static void parse_result(struct clickhouse *client, struct buffer *text, size_t limit,
                         struct table *table)
{
    json_auto_t *result = json_loadb(buffer_string(text), text->size, JSON_ALLOW_NUL, NULL);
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

static void select_table(struct clickhouse *client, const struct sql_request *request,
                         struct table *table)
{
    SCOPED_BUFFER settings = {0};
    buffer_append_string(&settings,
                         "&default_format=JSONCompact&output_format_json_quote_64bit_integers=1");
    if (request->is_restricted) {
        buffer_printf(&settings, "&max_result_rows=%d&max_result_bytes=%d&max_execution_time=%d",
                      RESTRICTED_SQL_ROWS, RESTRICTED_SQL_BYTES, RESTRICTED_SQL_S);
        /* The server limits the size that the result has in its own memory. The JSON text can be
         * far larger, so the client limits that too. */
        client->max_output_bytes = RESTRICTED_SQL_BYTES;
    }
    /* Besides refusing writes, readonly=1 keeps the query from changing the limits above, and from
     * reaching files and other servers through table functions. */
    buffer_append_string(&settings, "&readonly=1");
    SCOPED_BUFFER text = {0};
    clickhouse_run(client, &(struct clickhouse_request){.sql = request->text,
                                                        .settings = buffer_string(&settings),
                                                        .output = &text});
    parse_result(client, &text, request->limit, table);
}

bool clickhouse_run_user_sql(struct clickhouse *client, const struct sql_request *request,
                             struct renderer *renderer, struct error *err)
{
    if (!request->text[strspn(request->text, " \t\r\n;")])
        return error_set(err, ERROR_USAGE, "the query is empty; try 'SELECT * FROM hosts'");
    SCOPED(table) table = {0};
    select_table(client, request, &table);
    if (clickhouse_check(client, err)) {
        render_table(renderer, &table);
        return true;
    }
    if (client->code == CODE_READONLY)
        return error_set(err, ERROR_INPUT, "SQL is read-only here; use SELECT on the views");
    if (client->code != 0) /* The server was reached, and it rejected the query. */
        err->kind = ERROR_INPUT;
    return false;
}
