#include "collector/clickhouse/read/table.h"

#include <errno.h>
#include <jansson.h>

#include "shared/base/text.h"

/* 64-bit integers come as strings, and may be too large for a table's. */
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
    if (json_is_null(value)) {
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
        table_add_text(table, text ?: "");
    }
}

static const char *member(const json_t *columns, size_t index, const char *key)
{
    return json_string_value(json_object_get(json_array_get(columns, index), key)) ?: "";
}

void fleet_table_select(struct clickhouse *client, const char *sql, const char *settings,
                        size_t limit, struct table *table)
{
    SCOPED_BUFFER text = {0};
    AUTO_FREE char *all_settings = string_format(
        "&default_format=JSONCompact&output_format_json_quote_64bit_integers=1%s", settings ?: "");
    clickhouse_run(client, &(struct clickhouse_request){sql, all_settings, .output = &text});
    json_auto_t *result = json_loadb(buffer_string(&text), text.size, JSON_ALLOW_NUL, NULL);
    const json_t *columns = json_object_get(result, "meta"),
                 *rows = json_object_get(result, "data");
    if (!columns || (json_array_size(rows) > 0 && !json_is_array(json_array_get(rows, 0)))) {
        clickhouse_fail(client, 0, "the result is no table; give one SELECT, without a FORMAT");
        return;
    }
    for (size_t i = table->columns.count; i < json_array_size(columns); i++) {
        const char *name = member(columns, i, "name");
        table_add_column(table, name, name,
                         strcmp(name, "folded") == 0 ? COLUMN_STACK : COLUMN_PLAIN);
    }
    for (size_t row = 0; row < json_array_size(rows) && (!limit || row < limit); row++)
        for (size_t i = 0; i < table->columns.count; i++)
            add_cell(table, json_array_get(json_array_get(rows, row), i) ?: json_null(),
                     member(columns, i, "type"));
}
