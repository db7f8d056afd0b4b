#include "collector/table/render.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>

#include "collector/table/aligned.h"
#include "shared/base/text.h"

void renderer_deinit(struct renderer *renderer)
{
    ARRAY_FREE(renderer->widths);
    buffer_deinit(&renderer->line);
    buffer_deinit(&renderer->cell);
}

static void write_line(struct renderer *renderer)
{
    fwrite(buffer_string(&renderer->line), 1, renderer->line.size, renderer->out);
    renderer->line.size = 0;
}

/* Appends the number with 15 significant digits, or with 17 if 15 would not read back as the same
 * number. A whole number gets ".0", so that it still reads as a real. */
static void append_real(struct buffer *out, double value)
{
    char text[32];
    snprintf(text, sizeof text, "%.15g", value);
    if (strtod(text, NULL) != value)
        snprintf(text, sizeof text, "%.17g", value);
    buffer_printf(out, "%s%s", text, strpbrk(text, ".en") ? "" : ".0");
}

static void append_csv_text(struct renderer *renderer, const char *text)
{
    if (renderer->terminal_width) {
        renderer->cell.size = 0;
        text_append_printable(&renderer->cell, text);
        text = buffer_string(&renderer->cell);
    }
    struct buffer *line = &renderer->line;
    bool is_quoted = !*text || strpbrk(text, "\",;\t\r\n");
    if (is_quoted)
        buffer_append_byte(line, '"');
    if (*text && strchr("=+-@\t\r\n", *text)) /* A spreadsheet would run such text as a formula. */
        buffer_append_byte(line, '\'');
    for (; *text; text++) {
        if (*text == '"')
            buffer_append_byte(line, '"');
        buffer_append_byte(line, (uint8_t)*text);
    }
    if (is_quoted)
        buffer_append_byte(line, '"');
}

/* Appends Jansson's output, and escapes the control character DEL, which Jansson never does. */
static int append_dumped(const char *bytes, size_t size, void *out)
{
    for (const char *del; (del = memchr(bytes, 0x7f, size)); bytes = del + 1) {
        buffer_append(out, bytes, (size_t)(del - bytes));
        buffer_append_string(out, "\\u007f");
        size -= (size_t)(del + 1 - bytes);
    }
    buffer_append(out, bytes, size);
    return 0;
}

static void append_json(struct renderer *renderer, const json_t *value)
{
    /* JSON allows unescaped C1 control characters, and some terminals obey them. */
    size_t flags = JSON_ENCODE_ANY | (renderer->terminal_width ? JSON_ENSURE_ASCII : 0);
    json_dump_callback(value, append_dumped, &renderer->line, flags);
}

static void append_json_text(struct renderer *renderer, const char *text)
{
    json_auto_t *string = json_string_nocheck(text);
    append_json(renderer, string);
}

static void append_json_list(struct renderer *renderer, const char *text)
{
    json_auto_t *list = json_loads(text, 0, NULL);
    append_json(renderer, list ?: json_null());
}

static void append_value(struct renderer *renderer, const struct table *table,
                         const struct cell *cell)
{
    bool is_json = renderer->format == RENDER_JSON;
    if (cell->type == CELL_TEXT)
        (is_json ? append_json_text : append_csv_text)(renderer, table_text(table, cell));
    else if (cell->type == CELL_INTEGER)
        buffer_printf(&renderer->line, "%" PRId64, cell->integer);
    else if (cell->type == CELL_REAL && (!is_json || isfinite(cell->real)))
        append_real(&renderer->line, cell->real);
    else if (is_json)
        buffer_append_string(&renderer->line, "null");
}

static void write_csv(struct renderer *renderer, const struct table *table)
{
    size_t column_count = table->columns.count;
    for (size_t column = 0; !renderer->has_started && column < column_count; column++) {
        append_csv_text(renderer, table->columns.items[column].name);
        buffer_append_byte(&renderer->line, column + 1 < column_count ? ',' : '\n');
    }
    write_line(renderer);
    for (size_t row = 0; row < table_row_count(table); row++) {
        for (size_t column = 0; column < column_count; column++) {
            append_value(renderer, table, table_cell(table, row, column));
            buffer_append_byte(&renderer->line, column + 1 < column_count ? ',' : '\n');
        }
        write_line(renderer);
    }
}

static void append_json_cell(struct renderer *renderer, const struct table *table, size_t row,
                             size_t column)
{
    const struct cell *cell = table_cell(table, row, column);
    if (table->columns.items[column].style == COLUMN_LIST && cell->type == CELL_TEXT)
        append_json_list(renderer, table_text(table, cell));
    else
        append_value(renderer, table, cell);
}

static bool repeats_a_name(const struct table *table)
{
    for (size_t i = 0; i < table->columns.count; i++)
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(table->columns.items[i].name, table->columns.items[earlier].name) == 0)
                return true;
    return false;
}

static void write_json_objects(struct renderer *renderer, const struct table *table)
{
    if (!renderer->has_started && repeats_a_name(table))
        renderer->has_merged_columns = true;
    struct buffer *line = &renderer->line;
    for (size_t row = 0; row < table_row_count(table); row++) {
        buffer_append_string(line, renderer->rows_written + row ? ",\n {" : "[{");
        for (size_t column = 0; column < table->columns.count; column++) {
            buffer_append_string(line, column ? ", " : "");
            append_json_text(renderer, table->columns.items[column].name);
            buffer_append_string(line, ": ");
            append_json_cell(renderer, table, row, column);
        }
        buffer_append_byte(line, '}');
        write_line(renderer);
    }
}

static void start_json_table(struct renderer *renderer, const struct table *table)
{
    struct buffer *line = &renderer->line;
    buffer_append_string(line, renderer->tables_written ? ",\n {" : "[{");
    if (renderer->table_name)
        buffer_printf(line, "\"name\": \"%s\", ", renderer->table_name);
    buffer_append_string(line, "\"columns\": [");
    for (size_t column = 0; column < table->columns.count; column++) {
        buffer_append_string(line, column ? ", " : "");
        append_json_text(renderer, table->columns.items[column].name);
    }
    buffer_append_string(line, "], \"rows\": [");
    write_line(renderer);
}

static void write_json_table(struct renderer *renderer, const struct table *table)
{
    if (!renderer->has_started)
        start_json_table(renderer, table);
    struct buffer *line = &renderer->line;
    for (size_t row = 0; row < table_row_count(table); row++) {
        buffer_append_string(line, renderer->rows_written + row ? ",\n  [" : "\n  [");
        for (size_t column = 0; column < table->columns.count; column++) {
            buffer_append_string(line, column ? ", " : "");
            append_json_cell(renderer, table, row, column);
        }
        buffer_append_byte(line, ']');
        write_line(renderer);
    }
}

void render_part(struct renderer *renderer, const struct table *table)
{
    if (renderer->format == RENDER_CSV)
        write_csv(renderer, table);
    else if (render_has_table_shape(renderer))
        write_json_table(renderer, table);
    else if (renderer->format == RENDER_JSON)
        write_json_objects(renderer, table);
    else
        aligned_write(renderer, table);
    renderer->has_started = true;
    renderer->rows_written += table_row_count(table);
}

void render_table(struct renderer *renderer, const struct table *table)
{
    render_part(renderer, table);
    if (render_has_table_shape(renderer))
        fputs(table->is_cut ? "], \"is_cut\": true}" : "]}", renderer->out);
    else if (renderer->format == RENDER_JSON)
        fputs(renderer->rows_written ? "]\n" : "[]\n", renderer->out);
    renderer->has_started = false;
    renderer->rows_written = 0;
    renderer->tables_written++;
    renderer->widths.count = 0;
}

void render_finish(struct renderer *renderer)
{
    if (render_has_table_shape(renderer))
        fputs(renderer->tables_written ? "]\n" : "[]\n", renderer->out);
}
