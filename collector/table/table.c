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
    ARRAY_PUSH(table->cells, (struct cell){CELL_REAL, .real = value == 0 ? 0 : value});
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
    if (is_known)
        table_add_real(table, value);
    else
        table_add_null(table);
}

void table_clear_rows(struct table *table)
{
    table->cells.count = 0;
    table->text.size = 0;
}

void table_keep_rows(struct table *table, size_t count)
{
    if (count >= table_row_count(table))
        return;
    table->cells.count = count * table->columns.count;
    struct buffer kept = {0};
    ARRAY_EACH (cell, table->cells) {
        if (cell->type != CELL_TEXT)
            continue;
        const char *text = table_text(table, cell);
        cell->text_offset = kept.size;
        buffer_append(&kept, text, strlen(text) + 1);
    }
    buffer_deinit(&table->text);
    table->text = kept;
}

struct row_order {
    const struct table *table;
    size_t column;
    bool is_descending;
};

/* A long double holds every 64-bit integer exactly. */
static long double number_of(const struct cell *cell)
{
    return cell->type == CELL_INTEGER ? (long double)cell->integer : cell->real;
}

static int compare_cells(const struct row_order *order, const struct cell *a, const struct cell *b)
{
    if (a->type == CELL_NULL || b->type == CELL_NULL)
        return COMPARE(a->type == CELL_NULL, b->type == CELL_NULL);
    int result = COMPARE(a->type == CELL_TEXT, b->type == CELL_TEXT);
    if (result == 0 && a->type == CELL_TEXT)
        result = strcmp(table_text(order->table, a), table_text(order->table, b));
    else if (result == 0)
        result = COMPARE(number_of(a), number_of(b));
    return order->is_descending ? -result : result;
}

static int compare_rows(const void *left, const void *right, void *context)
{
    const struct row_order *order = context;
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int result = compare_cells(order, table_cell(order->table, a, order->column),
                               table_cell(order->table, b, order->column));
    return result ?: COMPARE(a, b);
}

void table_sort(struct table *table, size_t column, bool is_descending)
{
    size_t count = table_row_count(table), width = table->columns.count;
    if (count < 2)
        return;
    AUTO_FREE size_t *rows = NEW_ARRAY(size_t, count);
    for (size_t i = 0; i < count; i++)
        rows[i] = i;
    qsort_r(rows, count, sizeof *rows, compare_rows,
            &(struct row_order){table, column, is_descending});
    struct cell *sorted = NEW_ARRAY(struct cell, count * width);
    for (size_t i = 0; i < count; i++)
        memcpy(&sorted[i * width], table_cell(table, rows[i], 0), width * sizeof *sorted);
    free(table->cells.items);
    table->cells.items = sorted;
    table->cells.capacity = count * width;
}
