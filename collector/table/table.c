#include "collector/table/table.h"

#include "shared/base/text.h"

void table_deinit(struct table *table)
{
    ARRAY_EACH (column, table->columns) {
        free(column->name);
        free(column->heading);
    }
    ARRAY_FREE(table->columns);
    ARRAY_FREE(table->cells);
    buffer_deinit(&table->text);
}

void table_add_column(struct table *table, const char *name, const char *heading,
                      enum column_style style)
{
    struct column column = {text_copy_utf8(name, strlen(name)), .style = style};
    string_replace(&column.heading, heading);
    ARRAY_PUSH(table->columns, column);
}

void table_add_null(struct table *table)
{
    ARRAY_PUSH(table->cells, (struct cell){CELL_NULL});
}

void table_add_integer(struct table *table, int64_t value)
{
    ARRAY_PUSH(table->cells, (struct cell){CELL_INTEGER, .integer = value});
}

void table_add_real(struct table *table, double value)
{
    ARRAY_PUSH(table->cells, (struct cell){CELL_REAL, .real = value});
}

void table_add_text(struct table *table, const char *text)
{
    table_add_text_n(table, text, strlen(text));
}

void table_add_text_n(struct table *table, const void *bytes, size_t size)
{
    ARRAY_PUSH(table->cells, (struct cell){CELL_TEXT, .text_offset = table->text.size});
    text_append_utf8(&table->text, bytes, size);
    buffer_append_byte(&table->text, '\0');
}

void table_add_text_or_null(struct table *table, const char *text)
{
    if (*text)
        table_add_text(table, text);
    else
        table_add_null(table);
}

void table_add_real_or_null(struct table *table, bool is_known, double value)
{
    ARRAY_PUSH(table->cells, (struct cell){is_known ? CELL_REAL : CELL_NULL, .real = value});
}

void table_clear_rows(struct table *table)
{
    table->cells.count = 0;
    table->text.size = 0;
}
