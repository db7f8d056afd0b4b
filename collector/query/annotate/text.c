#include "collector/query/annotate/text.h"

#include <inttypes.h>
#include <math.h>

#include "collector/table/short_name.h"
#include "shared/base/text.h"

enum {
    TAB_WIDTH = 8,
    PERCENT_WIDTH = 8,
    ERROR_WIDTH = 9,
    SAMPLES_WIDTH = 9,
    LINE_WIDTH = 7,
    SHORT_CHAIN_BYTES = 50,
};

struct writer {
    const struct annotation *annotation;
    const char *function;
    FILE *out;
    struct buffer line; /* It may hold untrusted text, which end_line escapes. */
    int place_width;    /* The width of the column of line numbers or addresses. */
};

static void writer_deinit(struct writer *writer)
{
    buffer_deinit(&writer->line);
}

static void end_line(struct writer *writer)
{
    struct buffer *line = &writer->line;
    while (line->size > 0 && line->data[line->size - 1] == ' ')
        line->size--;
    SCOPED_BUFFER printable = {0};
    text_append_printable(&printable, buffer_string(line));
    fprintf(writer->out, "%s\n", buffer_string(&printable));
    line->size = 0;
}

static void add_source(struct writer *writer, const char *source, bool keeps_indent)
{
    if (!source)
        return;
    buffer_append_string(&writer->line, "  ");
    size_t column = 0;
    for (const char *at = keeps_indent ? source : source + strspn(source, " \t"); *at; at++) {
        size_t width = *at == '\t' ? TAB_WIDTH - column % TAB_WIDTH : (*at & 0xc0) != 0x80;
        if (*at == '\t')
            buffer_printf(&writer->line, "%*s", (int)width, "");
        else
            buffer_append_byte(&writer->line, (uint8_t)*at);
        column += width;
    }
}

static void add_percent(struct writer *writer, double percent, bool is_shown)
{
    if (is_shown)
        buffer_printf(&writer->line, "%*.2f%%", PERCENT_WIDTH - 1, percent);
    else
        buffer_printf(&writer->line, "%*s", PERCENT_WIDTH, "");
}

static void add_cost(struct writer *writer, struct annotated_cost cost)
{
    add_percent(writer, cost.percent, cost.count > 0);
    if (writer->annotation->has_errors && cost.count > 0)
        buffer_printf(&writer->line, " +/-%-*.2f", ERROR_WIDTH - 4,
                      ceil(cost.percent_error * 100) / 100);
    else if (writer->annotation->has_errors)
        buffer_printf(&writer->line, "%*s", ERROR_WIDTH, "");
}

/* Starts a line with the row's costs, which are blank if it has none, and its place. */
static void begin_line(struct writer *writer, const struct annotated_row *row, const char *place)
{
    add_cost(writer, row->self);
    add_cost(writer, row->total);
    add_percent(writer, row->share, row->self.count > 0);
    buffer_printf(&writer->line, "%*.0" PRId64 "%*s", SAMPLES_WIDTH, row->self.count,
                  writer->place_width, place);
}

static void begin_remark(struct writer *writer)
{
    begin_line(writer, &(struct annotated_row){0}, "");
    buffer_append_string(&writer->line, "  ");
}

static void add_location(struct writer *writer, struct annotated_line line)
{
    buffer_append_string(&writer->line, line.file ? text_basename(line.file) : "(no line)");
    if (line.number)
        buffer_printf(&writer->line, ":%" PRId64, line.number);
    add_source(writer, line.source, false);
}

/* A long chain of inlined calls is shown by its first and last, without template arguments. */
static void add_inlined(struct writer *writer, const struct annotated_row *row)
{
    AUTO_FREE char *calls = string_copy(row->inlined);
    if (strlen(calls) > SHORT_CHAIN_BYTES)
        short_name_empty_templates(calls);
    const char *first = strstr(calls, INLINED_SEPARATOR), *last = first;
    for (const char *next = first; next; next = strstr(next + 1, INLINED_SEPARATOR))
        last = next;
    if (first != last && strlen(calls) > SHORT_CHAIN_BYTES)
        buffer_printf(&writer->line, "inlined %.*s > ...%s, ", (int)(first - calls), calls, last);
    else
        buffer_printf(&writer->line, "inlined %s, ", calls);
    add_location(writer, row->inlined_line);
}

/* Writes the heading of the build whose rows start at `first`. */
static void write_heading(struct writer *writer, const struct annotated_row *first)
{
    const struct annotation *annotation = writer->annotation;
    const struct annotated_row *end = annotation->rows.items + annotation->rows.count;
    if (first > annotation->rows.items)
        end_line(writer);
    writer->place_width = LINE_WIDTH;
    for (const struct annotated_row *row = first;
         row < end && annotated_rows_share_build(row, first); row++) {
        int width = (int)strlen(row->address ?: row->offset ?: "") + 3;
        writer->place_width = MAX(writer->place_width, width);
    }
    buffer_printf(&writer->line, "%s in %s", writer->function, first->module ?: "");
    if (first->build_id)
        buffer_printf(&writer->line, ", build-id %s", first->build_id);
    end_line(writer);
    int error_width = annotation->has_errors ? ERROR_WIDTH : 0;
    buffer_printf(&writer->line, "%*s%*s%*s%*s%*s", PERCENT_WIDTH, "self",
                  error_width + PERCENT_WIDTH, "total", error_width + PERCENT_WIDTH, "share",
                  SAMPLES_WIDTH, "samples", writer->place_width,
                  annotation->shows_instructions ? " address" : "line");
    end_line(writer);
}

static bool lines_equal(struct annotated_line a, struct annotated_line b)
{
    return a.number == b.number && annotated_texts_equal(a.file, b.file);
}

/* `previous` is the row before in the same build, or else a zeroed row. */
static void write_line_row(struct writer *writer, const struct annotated_row *row,
                           const struct annotated_row *previous)
{
    bool is_same_file = annotated_texts_equal(row->line.file, previous->line.file);
    if (!is_same_file) {
        begin_remark(writer);
        buffer_append_string(&writer->line, row->line.file ?: "(no file)");
        end_line(writer);
    } else if (row->line.source && previous->line.source &&
               row->line.number > previous->line.number + 1) {
        begin_line(writer, &(struct annotated_row){0}, "...");
        end_line(writer);
    }
    char number[24] = "?";
    if (row->line.number)
        snprintf(number, sizeof number, "%" PRId64, row->line.number);
    begin_line(writer, row, row->inlined && lines_equal(row->line, previous->line) ? "" : number);
    if (row->inlined) {
        buffer_append_string(&writer->line, "  | ");
        add_inlined(writer, row);
    } else {
        add_source(writer, row->line.source, true);
    }
    end_line(writer);
}

static void write_instruction_row(struct writer *writer, const struct annotated_row *row,
                                  const struct annotated_row *previous)
{
    if (!annotated_texts_equal(row->symbol, previous->symbol) && row->symbol &&
        (previous->symbol || strcmp(row->symbol, writer->function) != 0)) {
        bool is_itself = strcmp(row->symbol, writer->function) == 0;
        begin_remark(writer);
        buffer_printf(&writer->line, "%s%s:", is_itself ? "" : "inlined into ", row->symbol);
        end_line(writer);
    }
    bool has_place = row->address || row->offset;
    bool is_new_line =
        !lines_equal(row->line, previous->line) || (previous->inlined && !row->inlined);
    if (has_place && is_new_line) {
        begin_remark(writer);
        buffer_append_string(&writer->line, "; ");
        add_location(writer, row->line);
        end_line(writer);
    }
    if (row->inlined && (is_new_line || !annotated_texts_equal(row->inlined, previous->inlined) ||
                         !lines_equal(row->inlined_line, previous->inlined_line))) {
        begin_remark(writer);
        buffer_append_string(&writer->line, ";   ");
        add_inlined(writer, row);
        end_line(writer);
    }
    AUTO_FREE char *offset = string_format("%s%s", row->offset ? "+" : "", row->offset ?: "");
    begin_line(writer, row, row->address ?: offset);
    buffer_printf(&writer->line, "  %s", row->instruction ?: "");
    if (!has_place)
        add_location(writer, row->line);
    end_line(writer);
}

void annotation_write_text(const struct annotation *annotation, const char *function, FILE *out)
{
    static const struct annotated_row none;
    SCOPED(writer) writer = {annotation, function, out};
    ARRAY_EACH (row, annotation->rows) {
        bool is_first = row == annotation->rows.items || !annotated_rows_share_build(row, row - 1);
        if (is_first)
            write_heading(&writer, row);
        (annotation->shows_instructions ? write_instruction_row
                                        : write_line_row)(&writer, row, is_first ? &none : row - 1);
    }
}
