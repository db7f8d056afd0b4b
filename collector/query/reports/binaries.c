/* Lists the known binaries, and how much of the profile is in frames of each that have no name. */
#include "collector/query/reports/costs.h"
#include "collector/query/reports/ranking.h"

/* Returns a new array with a pair of rows for each module, for its named and its unnamed frames.
 * `pairs` maps a build-id to its pair. Pair 0 stays empty, for the binaries without samples. */
static struct ranked_row *sum_modules(const struct profile *profile, struct map *pairs)
{
    for (uint32_t i = 0; i < profile->modules.list.count; i++)
        map_put(pairs, map_key_of_string(names_text(&profile->modules, i)), i + 1);
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        const struct profile_function *function =
            &profile->functions.items[profile_frame_function(profile, i)];
        frame_rows[i] = (function->module + 1) * 2 + function->is_unnamed;
    }
    struct ranked_row *rows = NEW_ARRAY(struct ranked_row, (profile->modules.list.count + 1) * 2);
    ranked_sum(profile, frame_rows, rows);
    return rows;
}

static const char *text_at(const struct table *binaries, size_t row, enum binary_column column)
{
    const struct cell *cell = table_cell(binaries, row, column);
    return cell->type == CELL_TEXT ? table_text(binaries, cell) : "";
}

/* Returns whether the user should add files for this binary. A symbol table is enough if it names
 * every sampled frame. DWARF is enough unless the binary has an error, such as a missing .dwo or
 * dwz file. */
static bool is_missing_files(const struct table *binaries, size_t row,
                             const struct ranked_row *pair)
{
    const char *state = text_at(binaries, row, BINARY_STATE);
    if (strcmp(state, "symbols") == 0)
        return pair[1].total.count > 0;
    bool is_sampled = pair[0].total.count > 0 || pair[1].total.count > 0;
    return is_sampled &&
           (strcmp(state, "debuginfo") != 0 || *text_at(binaries, row, BINARY_LAST_ERROR));
}

static void add_columns(const struct table *binaries, bool only_missing, struct table *table)
{
    const char *headings[BINARY_COLUMN_COUNT] = {
        [BINARY_NAME] = "name",         [BINARY_STATE] = "state",
        [BINARY_BUILD_ID] = "build-id", [BINARY_ORIGIN] = only_missing ? NULL : "origin",
        [BINARY_LAST_ERROR] = "lacks",
    };
    table_add_column(table, "self_percent", "unnamed", COLUMN_PERCENT);
    table_add_column(table, "self_count", only_missing ? "samples" : NULL, COLUMN_PLAIN);
    table_add_column(table, "self_weight", NULL, COLUMN_PLAIN);
    table_add_column(table, "total_percent", "in stacks", COLUMN_PERCENT);
    table_add_column(table, "total_count", NULL, COLUMN_PLAIN);
    table_add_column(table, "total_weight", NULL, COLUMN_PLAIN);
    for (size_t i = 0; i < BINARY_COLUMN_COUNT; i++)
        table_add_column(table, binaries->columns.items[i].name, headings[i], COLUMN_PLAIN);
}

static void add_row(const struct profile *profile, const struct table *binaries,
                    const struct ranked_row *row, struct table *table)
{
    table_add_real(table, profile_percent(profile, row->self));
    cells_add_sums(table, row->self);
    table_add_real(table, profile_percent(profile, row->total));
    cells_add_sums(table, row->total);
    for (size_t column = 0; column < BINARY_COLUMN_COUNT; column++) {
        const struct cell *cell = table_cell(binaries, row->line, column);
        if (cell->type == CELL_TEXT)
            table_add_text(table, table_text(binaries, cell));
        else if (cell->type == CELL_INTEGER)
            table_add_integer(table, cell->integer);
        else
            table_add_null(table);
    }
}

static bool list_binaries(struct report_context *context, bool only_missing, struct error *err)
{
    struct profile_request shape = {.modules_by_build_id = true};
    const struct profile *profile = report_load(context, shape, err);
    SCOPED(table) binaries = {0};
    if (!profile || !source_binaries(context->source, &binaries, err))
        return false;
    SCOPED(map) pairs = {0};
    AUTO_FREE struct ranked_row *sums = sum_modules(profile, &pairs);

    /* Each row has the costs of one binary's unnamed frames. Its `line` indexes `binaries`. */
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, table_row_count(&binaries));
    size_t count = 0;
    for (uint32_t i = 0; i < table_row_count(&binaries); i++) {
        const char *build_id = text_at(&binaries, i, BINARY_BUILD_ID);
        const struct ranked_row *pair = &sums[map_get(&pairs, map_key_of_string(build_id)) * 2];
        if (!only_missing || is_missing_files(&binaries, i, pair))
            rows[count++] = (struct ranked_row){"", "", i, pair[1].self, pair[1].total};
    }
    enum report_order order = context->request->order;
    qsort_r(rows, count, sizeof *rows, ranked_compare, &order);

    count = table_apply_limit(&context->table, count, context->request->limit);
    add_columns(&binaries, only_missing, &context->table);
    for (size_t i = 0; i < count; i++)
        add_row(profile, &binaries, &rows[i], &context->table);
    if (only_missing && count > 0)
        report_note(context, "'farstack debuginfo add PATH' gives these their files, "
                             "and names past samples");
    else if (only_missing && !profile->why_empty)
        report_note(context, "no binary in these samples lacks a file");
    return true;
}

bool handle_binaries(struct report_context *context, struct error *err)
{
    return list_binaries(context, false, err);
}

bool handle_missing(struct report_context *context, struct error *err)
{
    return list_binaries(context, true, err);
}
