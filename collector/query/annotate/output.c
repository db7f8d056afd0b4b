/* Writes an annotation as CSV or JSON, and reads the JSON back. */
#include <math.h>

#include "collector/query/annotate/text.h"

enum value_type {
    REAL,  /* NAN is null. */
    COUNT, /* A negative number is null. */
    LINE,  /* 0 is null. */
    TEXT,
};

enum presence {
    ALWAYS,
    WITH_LINES,
    WITH_INSTRUCTIONS,
    WITH_ERRORS,
};

#define AT(member) offsetof(struct annotated_row, member)

static const struct row_column {
    const char *name;
    size_t offset;
    enum value_type type;
    enum presence presence;
} columns[] = {
    {"self_percent", AT(self.percent), REAL},
    {"self_cores", AT(self.cores), REAL},
    {"self_count", AT(self.count), COUNT},
    {"self_weight", AT(self.weight), COUNT},
    {"total_percent", AT(total.percent), REAL},
    {"total_cores", AT(total.cores), REAL},
    {"total_count", AT(total.count), COUNT},
    {"total_weight", AT(total.weight), COUNT},
    {"share", AT(share), REAL},
    {"module", AT(module), TEXT},
    {"build_id", AT(build_id), TEXT},
    {"symbol", AT(symbol), TEXT, WITH_INSTRUCTIONS},
    {"address", AT(address), TEXT, WITH_INSTRUCTIONS},
    {"offset", AT(offset), TEXT, WITH_INSTRUCTIONS},
    {"instruction", AT(instruction), TEXT, WITH_INSTRUCTIONS},
    {"instructions", AT(instruction_count), COUNT, WITH_LINES},
    {"file", AT(line.file), TEXT},
    {"line", AT(line.number), LINE},
    {"source", AT(line.source), TEXT},
    {"inlined", AT(inlined), TEXT},
    {"inlined_file", AT(inlined_line.file), TEXT},
    {"inlined_line", AT(inlined_line.number), LINE},
    {"inlined_source", AT(inlined_line.source), TEXT},
    {"self_percent_error", AT(self.percent_error), REAL, WITH_ERRORS},
    {"self_weight_error", AT(self.weight_error), REAL, WITH_ERRORS},
    {"total_percent_error", AT(total.percent_error), REAL, WITH_ERRORS},
    {"total_weight_error", AT(total.weight_error), REAL, WITH_ERRORS},
};

void annotation_deinit(struct annotation *annotation)
{
    ARRAY_FREE(annotation->rows);
    names_deinit(&annotation->strings);
}

static int compare_costs(const void *left, const void *right, void *rows)
{
    const struct annotated_row *a = (const struct annotated_row *)rows + *(const size_t *)left;
    const struct annotated_row *b = (const struct annotated_row *)rows + *(const size_t *)right;
    if (a->self.weight != b->self.weight)
        return COMPARE(b->self.weight, a->self.weight);
    return COMPARE(b->total.weight, a->total.weight) ?: COMPARE(a, b);
}

static size_t apply_limit(struct annotation *annotation, size_t limit)
{
    size_t count = annotation->rows.count;
    if (limit == 0 || count <= limit)
        return 0;
    AUTO_FREE size_t *ranked = NEW_ARRAY(size_t, count);
    for (size_t i = 0; i < count; i++)
        ranked[i] = i;
    qsort_r(ranked, count, sizeof *ranked, compare_costs, annotation->rows.items);
    AUTO_FREE bool *is_kept = NEW_ARRAY(bool, count);
    for (size_t i = 0; i < limit; i++)
        is_kept[ranked[i]] = true;
    annotation->rows.count = 0;
    for (size_t i = 0; i < count; i++)
        if (is_kept[i])
            annotation->rows.items[annotation->rows.count++] = annotation->rows.items[i];
    return count - limit;
}

static bool has_column(const struct annotation *annotation, const struct row_column *column)
{
    if (column->presence == WITH_ERRORS)
        return annotation->has_errors;
    return column->presence != (annotation->shows_instructions ? WITH_LINES : WITH_INSTRUCTIONS);
}

static void add_cell(struct table *table, enum value_type type, const void *value)
{
    if (type == REAL)
        table_add_real_or_null(table, !isnan(*(const double *)value), *(const double *)value);
    else if (type == TEXT && *(const char *const *)value)
        table_add_text(table, *(const char *const *)value);
    else if (type != TEXT && *(const int64_t *)value >= (type == LINE ? 1 : 0))
        table_add_integer(table, *(const int64_t *)value);
    else
        table_add_null(table);
}

static void write_table(const struct annotation *annotation, struct renderer *renderer)
{
    SCOPED(table) table = {0};
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        if (has_column(annotation, &columns[i]))
            table_add_column(&table, columns[i].name, NULL, COLUMN_PLAIN);
    ARRAY_EACH (row, annotation->rows)
        for (size_t i = 0; i < COUNT_OF(columns); i++)
            if (has_column(annotation, &columns[i]))
                add_cell(&table, columns[i].type, (const char *)row + columns[i].offset);
    render_table(renderer, &table);
}

size_t annotation_write(struct annotation *annotation, struct annotation *instructions,
                        const char *function, size_t limit, struct renderer *renderer)
{
    size_t omitted = apply_limit(annotation, limit) + apply_limit(instructions, limit);
    if (renderer->format != RENDER_TABLE) {
        write_table(annotation, renderer);
        return omitted;
    }
    annotation_write_text(annotation, function, renderer->out);
    if (instructions->rows.count > 0)
        fputc('\n', renderer->out);
    annotation_write_text(instructions, function, renderer->out);
    return omitted;
}

static void read_value(struct annotation *annotation, enum value_type type, const json_t *json,
                       void *value)
{
    if (type == REAL)
        *(double *)value = json_is_number(json) ? json_number_value(json) : NAN;
    else if (type == TEXT && json_is_string(json))
        *(const char **)value = names_copy(&annotation->strings, json_string_value(json));
    else if (type == COUNT)
        *(int64_t *)value = json_is_integer(json) ? json_integer_value(json) : -1;
    else if (type == LINE)
        *(int64_t *)value = MAX(json_integer_value(json), 0);
}

void annotation_read(struct annotation *annotation, const json_t *rows)
{
    annotation->has_errors = json_object_get(json_array_get(rows, 0), "self_percent_error") != NULL;
    for (size_t index = 0; index < json_array_size(rows); index++) {
        struct annotated_row row = {0};
        for (size_t i = 0; i < COUNT_OF(columns); i++)
            read_value(annotation, columns[i].type,
                       json_object_get(json_array_get(rows, index), columns[i].name),
                       (char *)&row + columns[i].offset);
        ARRAY_PUSH(annotation->rows, row);
    }
}
