/* Each column is as wide as its widest cell. In a pipe or a file nothing is ever cut. On a terminal
 * the widest text columns are narrowed until a row fits, and if it still does not fit, each row
 * continues on further lines. All widths are in terminal cells, not in bytes. */
#include "collector/table/aligned.h"

#include <inttypes.h>
#include <math.h>
#include <wchar.h>

#include "collector/table/short_name.h"
#include "collector/table/timestamp.h"
#include "shared/base/text.h"

#define ELLIPSIS "..."
#define HEADING_ROW SIZE_MAX

enum {
    ELLIPSIS_WIDTH = sizeof ELLIPSIS - 1,
    GAP_WIDTH = 2,
    /* If text would have to be narrower than this, rows take several lines instead. */
    MIN_TEXT_WIDTH = 16,
    WRAPPED_TEXT_WIDTH = 24, /* Text may be this wide in rows that take several lines. */
    CONTINUATION_INDENT = 2,
    /* In a pipe, wider cells do not widen their column, so one huge name does not pad every row. */
    MAX_PADDED_WIDTH = 100,
    STACK_LINES = 4, /* A terminal shows about this many lines of a stack. */
};

struct placed_column {
    size_t index, width;
    size_t number_width; /* The width of its widest number, which is never cut off. */
    bool has_text;       /* A column without text is aligned to the right. */
    bool starts_line;    /* The row continues on a new line at this column. */
};

typedef ARRAY(struct placed_column) column_layout;

/* Returns the start of the second character of valid UTF-8 text. */
static const char *next_character(const char *text)
{
    do
        text++;
    while ((*text & 0xc0) == 0x80);
    return text;
}

/* Returns the width of the text's first character on a terminal. */
static size_t character_width(const char *text)
{
    if ((unsigned char)*text < 0x80)
        return 1;
    wchar_t character = 0;
    size_t length = (size_t)(next_character(text) - text);
    bool is_known = mbrtowc(&character, text, length, &(mbstate_t){0}) == length;
    int width = is_known ? wcwidth(character) : -1;
    return width < 0 ? 1 : (size_t)width;
}

static size_t width_of(const char *text)
{
    size_t width = 0;
    for (; *text; text = next_character(text))
        width += character_width(text);
    return width;
}

/* Returns the end of the longest prefix of text that fits in the width. */
static const char *fitting_end(const char *text, size_t width)
{
    for (; *text && character_width(text) <= width; text = next_character(text))
        width -= character_width(text);
    return text;
}

/* Returns the longest suffix of text that fits in the width. */
static const char *fitting_start(const char *text, size_t width)
{
    for (size_t left = width_of(text); left > width; text = next_character(text))
        left -= character_width(text);
    return text;
}

static void append_spaces(struct buffer *out, size_t count)
{
    memset(buffer_reserve(out, count), ' ', count);
    out->size += count;
}

/* A number that rounds to zero is shown without a minus sign. */
static void append_real(struct buffer *out, double value, enum column_style style)
{
    if (style == COLUMN_PERCENT)
        buffer_printf(out, "%.2f%%", fabs(value) < 0.005 ? 0 : value);
    else if (style == COLUMN_ERROR)
        buffer_printf(out, "%.2f%%", ceil(fabs(value) * 100) / 100); /* Only 0 may look exact. */
    else if (style == COLUMN_DECIMAL)
        buffer_printf(out, "%.3f", fabs(value) < 0.0005 ? 0 : value);
    else
        buffer_printf(out, "%.15g", value);
}

/* Returns the text of one cell, which is stored in `out`. The row may be HEADING_ROW. */
static char *format_cell(struct buffer *out, const struct table *table, size_t row, size_t index)
{
    const struct column *column = &table->columns.items[index];
    const struct cell *cell = row == HEADING_ROW ? NULL : table_cell(table, row, index);
    out->size = 0;
    if (!cell)
        text_append_printable(out, column->heading);
    else if (cell->type == CELL_TEXT)
        text_append_printable(out, table_text(table, cell));
    else if (cell->type == CELL_INTEGER && column->style == COLUMN_TIME)
        buffer_append_string(out, TIMESTAMP_TEXT(cell->integer));
    else if (cell->type == CELL_INTEGER)
        buffer_printf(out, "%" PRId64, cell->integer);
    else if (cell->type == CELL_REAL)
        append_real(out, cell->real, column->style);
    return buffer_string(out);
}

/* Puts a column at the end of the layout, or an error beside the column that it belongs to. */
static void place_column(const struct table *table, column_layout *layout,
                         struct placed_column placed)
{
    const struct column *column = &table->columns.items[placed.index];
    size_t at = layout->count;
    ARRAY_PUSH(*layout, placed);
    for (;
         column->style == COLUMN_ERROR && at > 0 && layout->items[at - 1].index != column->error_of;
         at--)
        layout->items[at] = layout->items[at - 1];
    layout->items[at] = placed;
}

/* Lists the visible columns with their widths. The renderer remembers the widths, so that a column
 * never becomes narrower from one part of a result to the next. */
static void measure(struct renderer *renderer, const struct table *table, column_layout *layout)
{
    for (size_t index = 0; index < table->columns.count; index++) {
        if (index == renderer->widths.count)
            ARRAY_PUSH(renderer->widths, 0);
        if (!table->columns.items[index].heading)
            continue;
        size_t heading_width = width_of(format_cell(&renderer->cell, table, HEADING_ROW, index));
        struct placed_column column = {index, MAX(renderer->widths.items[index], heading_width)};
        for (size_t row = 0; row < table_row_count(table); row++) {
            size_t width = width_of(format_cell(&renderer->cell, table, row, index));
            if (renderer->terminal_width || width <= MAX_PADDED_WIDTH)
                column.width = MAX(column.width, width);
            if (table_cell(table, row, index)->type == CELL_TEXT)
                column.has_text = true;
            else
                column.number_width = MAX(column.number_width, width);
        }
        renderer->widths.items[index] = column.width;
        place_column(table, layout, column);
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

/* Divides the columns among as few lines as the terminal allows, and narrows them to fit. */
static void fit(column_layout *layout, size_t terminal_width)
{
    struct placed_column *columns = layout->items;
    size_t left = layout->count, room = terminal_width;
    bool is_one_line = width_with_cap(columns, left, MIN_TEXT_WIDTH) <= room;
    while (left > 0) {
        size_t count = is_one_line ? left : 1;
        while (count < left && width_with_cap(columns, count + 1, WRAPPED_TEXT_WIDTH) <= room)
            count++;
        size_t cap = MAX(room, MIN_TEXT_WIDTH); /* The widest columns are narrowed first. */
        while (cap > MIN_TEXT_WIDTH && width_with_cap(columns, count, cap) > room)
            cap--;
        for (size_t i = 0; i < count; i++)
            columns[i].width = capped_width(&columns[i], cap);
        columns->starts_line = columns != layout->items;
        columns += count;
        left -= count;
        room = terminal_width - MIN(terminal_width, CONTINUATION_INDENT);
    }
}

/* Appends the innermost frames of a folded stack on a few lines, breaking between frames. */
static void append_wrapped(struct buffer *line, const char *stack, size_t width)
{
    size_t indent = width_of(buffer_string(line));
    const char *at = fitting_start(stack, width * STACK_LINES);
    size_t room = width;
    if (at != stack) {
        at = strchr(at, ';') ?: at;
        buffer_append_string(line, ELLIPSIS);
        room -= ELLIPSIS_WIDTH;
    }
    for (const char *end = fitting_end(at, room); *end; end = fitting_end(at, width)) {
        const char *boundary = memrchr(at, ';', (size_t)(end - at));
        if (boundary && boundary != at)
            end = boundary + 1;
        buffer_append(line, at, (size_t)(end - at));
        buffer_append_byte(line, '\n');
        append_spaces(line, indent);
        at = end;
    }
    buffer_append_string(line, at);
}

/* Goes by the name, so that it also knows the columns of a user's SQL, such as user_leaf. */
static bool holds_functions(const struct column *column)
{
    static const char *const endings[] = {"function", "leaf", "caller", "callee"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with(column->name, endings[i]))
            return true;
    return false;
}

static bool has_language(const struct table *table, size_t row)
{
    for (size_t i = 0; row != HEADING_ROW && i < table->columns.count; i++)
        if (text_ends_with(table->columns.items[i].name, "language"))
            return table_cell(table, row, i)->type == CELL_TEXT;
    return false;
}

static void end_line(struct renderer *renderer)
{
    buffer_append_byte(&renderer->line, '\n');
    fwrite(renderer->line.data, 1, renderer->line.size, renderer->out);
    renderer->line.size = 0;
}

static void write_row(struct renderer *renderer, const struct table *table,
                      const column_layout *layout, size_t row)
{
    struct buffer *line = &renderer->line;
    size_t pending_spaces = 0; /* Written only before more text, so no line ends in spaces. */
    bool is_continued = false;
    for (size_t i = 0; i < layout->count; i++) {
        const struct placed_column *column = &layout->items[i];
        if (column->starts_line) {
            if (line->size)
                end_line(renderer);
            pending_spaces = CONTINUATION_INDENT;
            is_continued = true;
        }
        enum column_style style = table->columns.items[column->index].style;
        bool is_stack = style == COLUMN_STACK && row != HEADING_ROW;
        bool is_function = holds_functions(&table->columns.items[column->index]);
        char *whole = format_cell(&renderer->cell, table, row, column->index);
        bool is_too_wide = renderer->terminal_width && width_of(whole) > column->width;
        AUTO_FREE char *shortened = NULL;
        if (is_too_wide && is_stack)
            short_name_empty_templates(whole);
        else if (is_too_wide && is_function)
            shortened = short_name_create(whole, has_language(table, row),
                                          (struct name_room){column->width, width_of, ELLIPSIS});
        const char *text = shortened ?: whole;
        size_t width = width_of(text);
        size_t padding = column->width - MIN(width, column->width);
        if (!*text) {
            pending_spaces += padding + GAP_WIDTH;
            continue;
        }
        append_spaces(line, pending_spaces + (column->has_text ? 0 : padding));
        if (width <= column->width || !renderer->terminal_width) {
            buffer_append_string(line, text);
        } else if (is_stack && i + 1 == layout->count) {
            append_wrapped(line, text, column->width);
        } else {
            size_t start = line->size, room = column->width - ELLIPSIS_WIDTH;
            if (is_stack || style == COLUMN_PATH)
                buffer_printf(line, ELLIPSIS "%s", fitting_start(text, room));
            else
                buffer_printf(line, "%.*s" ELLIPSIS, (int)(fitting_end(text, room) - text), text);
            padding = column->width - width_of(buffer_string(line) + start);
        }
        pending_spaces = (column->has_text ? padding : 0) + GAP_WIDTH;
    }
    if (line->size || !is_continued)
        end_line(renderer);
}

void aligned_write(struct renderer *renderer, const struct table *table)
{
    if (table_row_count(table) == 0)
        return;
    AUTO_FREE column_layout layout = {0};
    measure(renderer, table, &layout);
    if (renderer->terminal_width)
        fit(&layout, renderer->terminal_width);
    if (renderer->rows_written == 0)
        write_row(renderer, table, &layout, HEADING_ROW);
    for (size_t row = 0; row < table_row_count(table); row++)
        write_row(renderer, table, &layout, row);
}
