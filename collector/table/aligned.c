#include "collector/table/aligned.h"

#include <inttypes.h>
#include <wchar.h>

#include "collector/table/abbreviate.h"
#include "collector/table/moment.h"
#include "shared/base/text.h"

#define ELLIPSIS "..."

enum {
    ELLIPSIS_WIDTH = sizeof ELLIPSIS - 1,
    GAP_WIDTH = 2,
    LEAST_TEXT_WIDTH = 16, /* Rather than cut text shorter, a row takes several lines, */
    FAIR_TEXT_WIDTH = 24,  /* and then gives it this much. */
    CONTINUATION_INDENT = 2,
    MOST_PADDED_WIDTH = 100, /* In a pipe, one huge name must not widen every row. */
    STACK_LINES = 4,         /* About this many show a stack on a terminal. */
};

struct placed_column {
    size_t index, width;
    size_t number_width; /* Numbers are never cut. */
    bool has_text;       /* Otherwise it is aligned right. */
    bool starts_line;    /* The columns before it have filled the terminal. */
};

struct layout {
    ARRAY(struct placed_column) columns;
};

static void layout_deinit(struct layout *layout)
{
    ARRAY_FREE(layout->columns);
}

/* Steps over one character of valid UTF-8, and returns the terminal cells that it takes. */
static size_t step(const char **text)
{
    const char *start = (*text)++;
    if ((unsigned char)*start < 0x80)
        return 1;
    while ((**text & 0xc0) == 0x80)
        ++*text;
    wchar_t character = 0;
    size_t length = (size_t)(*text - start);
    bool is_known = mbrtowc(&character, start, length, &(mbstate_t){0}) == length;
    int width = is_known ? wcwidth(character) : -1;
    return width < 0 ? 1 : (size_t)width;
}

static size_t width_of(const char *text)
{
    size_t width = 0;
    while (*text)
        width += step(&text);
    return width;
}

/* The end of the longest start of text that fits. */
static const char *fitting_end(const char *text, size_t width)
{
    size_t used = 0;
    for (const char *next = text; *next && (used += step(&next)) <= width;)
        text = next;
    return text;
}

/* The start of the longest end of text that fits. */
static const char *fitting_start(const char *text, size_t width)
{
    for (size_t left = width_of(text); left > width;)
        left -= step(&text);
    return text;
}

static void append_spaces(struct buffer *out, size_t count)
{
    memset(buffer_reserve(out, count), ' ', count);
    out->size += count;
}

/* A row of SIZE_MAX is the heading. The result lasts until the next call. */
static char *format_cell(struct buffer *out, const struct table *table, size_t row, size_t index)
{
    const struct column *column = &table->columns.items[index];
    const struct cell *cell = row == SIZE_MAX ? NULL : table_cell(table, row, index);
    out->size = 0;
    if (!cell)
        text_append_printable(out, column->heading);
    else if (cell->type == CELL_TEXT)
        text_append_printable(out, table_text(table, cell));
    else if (cell->type == CELL_INTEGER && column->style == COLUMN_MOMENT)
        buffer_append_string(out, MOMENT_TEXT(cell->integer));
    else if (cell->type == CELL_INTEGER)
        buffer_printf(out, "%" PRId64, cell->integer);
    else if (cell->type == CELL_REAL && column->style == COLUMN_PERCENT)
        buffer_printf(out, "%.2f%%", cell->real);
    else if (cell->type == CELL_REAL)
        buffer_printf(out, column->style == COLUMN_DECIMAL ? "%.3f" : "%.15g", cell->real);
    return buffer_string(out);
}

/* Columns only widen from one part of a result to the next. */
static void measure(struct renderer *renderer, const struct table *table, struct layout *layout)
{
    for (size_t index = 0; index < table->columns.count; index++) {
        if (index == renderer->widths.count)
            ARRAY_PUSH(renderer->widths, 0);
        if (!table->columns.items[index].heading)
            continue;
        size_t heading_width = width_of(format_cell(&renderer->cell, table, SIZE_MAX, index));
        struct placed_column column = {index, MAX(renderer->widths.items[index], heading_width)};
        for (size_t row = 0; row < table_row_count(table); row++) {
            size_t width = width_of(format_cell(&renderer->cell, table, row, index));
            if (renderer->terminal_width || width <= MOST_PADDED_WIDTH)
                column.width = MAX(column.width, width);
            if (table_cell(table, row, index)->type == CELL_TEXT)
                column.has_text = true;
            else
                column.number_width = MAX(column.number_width, width);
        }
        renderer->widths.items[index] = column.width;
        ARRAY_PUSH(layout->columns, column);
    }
}

static size_t capped_width(const struct placed_column *column, size_t cap)
{
    return MAX(column->number_width, MIN(column->width, cap));
}

static size_t width_with_cap(const struct placed_column *columns, size_t count, size_t cap)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += (i ? GAP_WIDTH : 0) + capped_width(&columns[i], cap);
    return total;
}

/* Narrows the widest columns of one line first. */
static void shrink(struct placed_column *columns, size_t count, size_t room)
{
    size_t cap = MAX(room, LEAST_TEXT_WIDTH);
    while (cap > LEAST_TEXT_WIDTH && width_with_cap(columns, count, cap) > room)
        cap--;
    for (size_t i = 0; i < count; i++)
        columns[i].width = capped_width(&columns[i], cap);
}

static void fit(struct layout *layout, size_t terminal_width)
{
    struct placed_column *columns = layout->columns.items;
    size_t left = layout->columns.count, room = terminal_width;
    bool is_one_line = width_with_cap(columns, left, LEAST_TEXT_WIDTH) <= room;
    while (left > 0) {
        size_t count = is_one_line ? left : 1;
        while (count < left && width_with_cap(columns, count + 1, FAIR_TEXT_WIDTH) <= room)
            count++;
        shrink(columns, count, room);
        columns->starts_line = columns != layout->columns.items;
        columns += count;
        left -= count;
        room = terminal_width - MIN(terminal_width, CONTINUATION_INDENT);
    }
}

/* Shows the leaf's end of a stack on a few lines, broken between frames where that is possible. */
static void append_wrapped(struct buffer *line, const char *stack, size_t width)
{
    size_t indent = width_of(buffer_string(line));
    const char *at = fitting_start(stack, width * STACK_LINES);
    size_t room = width;
    if (at != stack) {
        const char *boundary = strchr(at, ';');
        at = boundary ? boundary : at;
        buffer_append_string(line, ELLIPSIS);
        room -= ELLIPSIS_WIDTH;
    }
    for (const char *end; *(end = fitting_end(at, room)); at = end, room = width) {
        const char *boundary = memrchr(at, ';', (size_t)(end - at));
        if (boundary && boundary != at)
            end = boundary + 1;
        buffer_append(line, at, (size_t)(end - at));
        buffer_append_byte(line, '\n');
        append_spaces(line, indent);
    }
    buffer_append_string(line, at);
}

/* Returns the width that it used. */
static size_t append_cut(struct buffer *line, const char *text, size_t width, bool keeps_end)
{
    size_t start = line->size, room = width - ELLIPSIS_WIDTH;
    if (keeps_end)
        buffer_printf(line, ELLIPSIS "%s", fitting_start(text, room));
    else
        buffer_printf(line, "%.*s" ELLIPSIS, (int)(fitting_end(text, room) - text), text);
    return width_of(buffer_string(line) + start);
}

/* A function loses its template arguments and then its outer scopes, and a stack the former. */
static const char *abbreviate(char *text, size_t width, bool is_stack)
{
    abbreviate_templates(text);
    if (is_stack || width_of(text) <= width)
        return text;
    const char *inner = abbreviate_scopes(text, width - ELLIPSIS_WIDTH);
    if (inner - text < ELLIPSIS_WIDTH || width_of(inner) + ELLIPSIS_WIDTH > width)
        return inner;
    return memcpy(text + (inner - text) - ELLIPSIS_WIDTH, ELLIPSIS, ELLIPSIS_WIDTH);
}

static void end_line(struct renderer *renderer)
{
    buffer_append_byte(&renderer->line, '\n');
    fwrite(renderer->line.data, 1, renderer->line.size, renderer->out);
    renderer->line.size = 0;
}

static void write_row(struct renderer *renderer, const struct table *table,
                      const struct layout *layout, size_t row)
{
    struct buffer *line = &renderer->line;
    size_t owed = 0; /* Spaces are only written when something follows them. */
    bool is_continued = false;
    for (size_t i = 0; i < layout->columns.count; i++) {
        const struct placed_column *column = &layout->columns.items[i];
        if (column->starts_line) {
            if (line->size)
                end_line(renderer);
            owed = CONTINUATION_INDENT;
            is_continued = true;
        }
        enum column_style style = table->columns.items[column->index].style;
        bool is_stack = style == COLUMN_STACK && row != SIZE_MAX;
        bool is_function = strcmp(table->columns.items[column->index].name, "function") == 0;
        char *whole = format_cell(&renderer->cell, table, row, column->index);
        const char *text = whole;
        if (renderer->terminal_width && (is_stack || is_function) &&
            width_of(whole) > column->width)
            text = abbreviate(whole, column->width, is_stack);
        size_t width = width_of(text);
        size_t padding = column->width - MIN(width, column->width);
        if (!*text) {
            owed += padding + GAP_WIDTH;
            continue;
        }
        append_spaces(line, owed + (column->has_text ? 0 : padding));
        if (width <= column->width || !renderer->terminal_width)
            buffer_append_string(line, text);
        else if (is_stack && i + 1 == layout->columns.count)
            append_wrapped(line, text, column->width);
        else
            padding = column->width -
                      append_cut(line, text, column->width, is_stack || style == COLUMN_PATH);
        owed = (column->has_text ? padding : 0) + GAP_WIDTH;
    }
    if (line->size || !is_continued)
        end_line(renderer);
}

void aligned_write(struct renderer *renderer, const struct table *table)
{
    if (table_row_count(table) == 0)
        return;
    SCOPED(layout) layout = {0};
    measure(renderer, table, &layout);
    if (renderer->terminal_width)
        fit(&layout, renderer->terminal_width);
    if (renderer->rows_written == 0)
        write_row(renderer, table, &layout, SIZE_MAX);
    for (size_t row = 0; row < table_row_count(table); row++)
        write_row(renderer, table, &layout, row);
}
