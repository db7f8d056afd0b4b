/* The reports about one function: its callers, its callees and its source lines. */
#include "collector/query/reports/costs.h"
#include "collector/query/reports/ranking.h"

/* Returns a new array that says, for each frame in profile->frames, whether it is in the
 * requested function. If `of_one_function` is false, every frame is. */
static bool *find_frames(const struct profile *profile, bool of_one_function)
{
    bool *is_in_function = NEW_ARRAY(bool, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++)
        is_in_function[i] =
            !of_one_function ||
            profile->functions.items[profile_frame_function(profile, i)].is_requested;
    return is_in_function;
}

/* Returns the row of the callers or callees table that a stack's cost goes to. That is normally the
 * index of the calling or the called function. If there is none, it is functions.count, which is
 * the row [root] or [self]. If the caller is unknown because the stack is incomplete, it is
 * functions.count plus the stack's enum stack_ending. */
static size_t find_neighbour(const struct profile *profile, uint32_t stack,
                             const bool *is_in_function, bool of_callers)
{
    const struct profile_node *nodes = profile->nodes.items;
    enum stack_ending ending = nodes[stack].ending;
    uint32_t neighbour = 0;
    for (uint32_t node = stack, inner = 0; node; inner = node, node = nodes[node].parent) {
        if (is_in_function[nodes[node].frame])
            neighbour = of_callers ? nodes[node].parent : inner;
        if (is_in_function[nodes[node].frame] && !of_callers)
            break;
    }
    if (neighbour)
        return profile_frame_function(profile, nodes[neighbour].frame);
    bool is_cut = of_callers && profile_cut_marks[ending];
    return profile->functions.count + (is_cut ? ending : 0);
}

/* Each stack counts for exactly one row, so the rows add up to the function's total. Under
 * recursion, that row is the caller of the outermost call, or the callee of the innermost call. */
static bool list_neighbours(struct report_context *context, bool of_callers, struct error *err)
{
    const struct profile *profile = report_load(context, (struct profile_request){0}, err);
    if (!profile)
        return false;
    struct table *table = &context->table;
    size_t count = profile->functions.count;
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, count + ENDING_COUNT);
    for (uint32_t i = 0; i < count; i++)
        rows[i] = ranked_function(profile, i);
    for (size_t ending = 0; ending < ENDING_COUNT; ending++)
        rows[count + ending] = (struct ranked_row){profile_cut_marks[ending], ""};
    rows[count] = (struct ranked_row){of_callers ? "[root]" : "[self]", ""};
    AUTO_FREE bool *is_in_function = find_frames(profile, true);
    ARRAY_EACH (sample, profile->samples)
        cost_add(&rows[find_neighbour(profile, sample->stack, is_in_function, of_callers)].total,
                 sample->cost);
    ARRAY_EACH (entry, profile->variances)
        rows[find_neighbour(profile, entry->stack, is_in_function, of_callers)].total_variance +=
            entry->variance;
    count = ranked_sort(rows, count + ENDING_COUNT, REPORT_BY_TOTAL);
    count = table_apply_limit(table, count, context->request->limit);

    columns_add_cost(table, profile, "");
    table_add_column(table, "share", "share", COLUMN_PERCENT);
    table_add_column(table, "function", of_callers ? "caller" : "callee", COLUMN_PLAIN);
    columns_add_place(table, profile);
    columns_add_error(table, profile, "");
    for (size_t i = 0; i < count; i++) {
        cells_add_cost(table, profile, rows[i].total);
        cells_add_percent(table, rows[i].total.weight, profile->kept.weight);
        table_add_text(table, rows[i].name);
        cells_add_place(table, profile, &rows[i], context->request->format);
        cells_add_error(table, profile, rows[i].total_variance);
    }
    return true;
}

bool handle_callers(struct report_context *context, struct error *err)
{
    return list_neighbours(context, true, err);
}

bool handle_callees(struct report_context *context, struct error *err)
{
    return list_neighbours(context, false, err);
}

/* Makes a row for each distinct source line of the function, starting at rows[1], and returns how
 * many it made. frame_rows maps the frames of other functions to row 0, which is never shown. */
static size_t make_line_rows(const struct profile *profile, const bool *is_in_function,
                             uint32_t *frame_rows, struct ranked_row *rows)
{
    SCOPED(map) numbers = {0};
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        if (!is_in_function[i])
            continue;
        const struct profile_frame *frame = &profile->frames.items[i];
        const struct profile_function *function = &profile->functions.items[frame->function];
        uint64_t *number = map_slot(
            &numbers,
            MAP_KEY((uint64_t)function->name << 32 | frame->file,
                    ((uint64_t)function->module * LANGUAGE_COUNT + function->language) << 32 |
                        frame->line));
        if (*number == 0)
            *number = numbers.count;
        frame_rows[i] = (uint32_t)*number;
        rows[*number] = (struct ranked_row){
            profile_frame_name(profile, i), names_text(&profile->files, frame->file), frame->line,
            .language = function->language,
            .module = profile_function_module(profile, frame->function)};
    }
    return numbers.count;
}

/* Returns whether the rows have functions of one name from different modules. */
static bool has_namesakes(const struct ranked_row *rows, size_t count)
{
    SCOPED(map) first_rows = {0};
    for (size_t i = 0; i < count; i++) {
        uint64_t *first = map_slot(&first_rows, map_key_of_string(rows[i].name));
        *first = *first ?: i + 1;
        if (strcmp(rows[*first - 1].module, rows[i].module) != 0)
            return true;
    }
    return false;
}

void report_lines(const struct profile *profile, bool of_one_function, enum report_order order,
                  size_t limit, struct table *table)
{
    AUTO_FREE bool *is_in_function = find_frames(profile, of_one_function);
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, profile->frames.count + 1);
    size_t count = make_line_rows(profile, is_in_function, frame_rows, rows);
    ranked_sum(profile, frame_rows, rows);
    count = ranked_sort(rows + 1, count, order);
    bool has_modules = has_namesakes(rows + 1, count);
    count = table_apply_limit(table, count, limit);

    columns_add_cost(table, profile, "self");
    columns_add_cost(table, profile, "total");
    table_add_column(table, "function", of_one_function ? NULL : "function", COLUMN_PLAIN);
    table_add_column(table, "line", "line", COLUMN_PLAIN);
    table_add_column(table, "file", "file", COLUMN_PATH);
    if (profile->languages)
        table_add_column(table, "language", NULL, COLUMN_PLAIN);
    if (has_modules)
        table_add_column(table, "module", "module", COLUMN_PLAIN);
    columns_add_error(table, profile, "self");
    columns_add_error(table, profile, "total");
    for (const struct ranked_row *row = rows + 1; row <= rows + count; row++) {
        cells_add_cost(table, profile, row->self);
        cells_add_cost(table, profile, row->total);
        table_add_text(table, row->name);
        if (row->line)
            table_add_integer(table, row->line);
        else
            table_add_null(table);
        table_add_text_or_null(table, row->place);
        if (profile->languages)
            table_add_text_or_null(table, language_name(row->language) ?: "");
        if (has_modules)
            table_add_text(table, row->module);
        cells_add_error(table, profile, row->self_variance);
        cells_add_error(table, profile, row->total_variance);
    }
}

/* Says why, if none of the frames that the report is about has a line. */
static void note_absent_lines(struct report_context *context)
{
    const struct profile *profile = &context->profile;
    bool has_native = false;
    ARRAY_EACH (frame, profile->frames) {
        const struct profile_function *function = &profile->functions.items[frame->function];
        if ((context->function && !function->is_requested) ||
            (function->language && context->request->filter.frames == SHOW_NATIVE_FRAMES))
            continue;
        if (frame->line)
            return;
        has_native |= function->language == LANGUAGE_NONE;
    }
    if (has_native)
        report_note(context, "no line is known, for lack of DWARF; build with -g, or give the "
                             "debug file to 'farstack debuginfo add'");
    else
        report_note(context, "the runtime gave no line, as for a function that is written in C");
}

bool handle_lines(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    struct profile_request shape = {.detail = PROFILE_LINES};
    const struct profile *profile = report_load(context, shape, err);
    if (!profile)
        return false;
    if (!profile->why_empty)
        note_absent_lines(context);
    report_lines(profile, context->function != NULL, request->order, request->limit,
                 &context->table);
    return true;
}
