#include "collector/query/reports/binaries.h"

struct usage {
    /* `self` is the cost of the stacks whose leaf is an unnamed frame of the binary, and `total` is
     * that of the stacks with such a frame anywhere. */
    struct cost self, total;
    bool is_sampled;
};

struct ranked_binary {
    size_t row;
    struct usage usage;
};

static void sum_unnamed(const struct profile *profile, struct usage *by_module)
{
    size_t count = profile->modules.list.count;
    AUTO_FREE struct ranked_row *items =
        /* Each module has two rows: the first for its named frames, and the second for its unnamed
         * ones. */
        NEW_ARRAY(struct ranked_row, count * 2);
    AUTO_FREE uint32_t *site_rows = NEW_ARRAY(uint32_t, profile->sites.count);
    for (uint32_t i = 0; i < profile->sites.count; i++) {
        const struct profile_function *function =
            &profile->functions.items[profile_site_function(profile, i)];
        site_rows[i] = function->module * 2 + function->is_unnamed;
    }
    ranked_sum(profile, site_rows, items);
    for (size_t i = 0; i < count; i++) {
        const struct ranked_row *named = &items[i * 2], *unnamed = named + 1;
        by_module[i] = (struct usage){unnamed->self, unnamed->total,
                                      named->total.count > 0 || unnamed->total.count > 0};
    }
}

static const char *text_at(const struct table *binaries, size_t row, enum binary_column column)
{
    const struct cell *cell = table_cell(binaries, row, column);
    return cell->type == CELL_TEXT ? table_text(binaries, cell) : "";
}

/* Returns whether the user should add files for this binary. A symbol table is enough if it names
 * every sampled frame. DWARF is enough unless the binary has an error, such as a missing .dwo or
 * dwz file. */
static bool is_missing_files(const struct table *binaries, size_t row, const struct usage *usage)
{
    const char *state = text_at(binaries, row, BINARY_STATE);
    if (strcmp(state, "symbols") == 0)
        return usage->total.count > 0;
    return usage->is_sampled &&
           (strcmp(state, "debuginfo") != 0 || *text_at(binaries, row, BINARY_LAST_ERROR));
}

static int compare_ranked(const void *left, const void *right, void *context)
{
    const struct ranked_binary *a = left, *b = right;
    int by_self = cost_compare(a->usage.self, b->usage.self);
    int by_total = cost_compare(a->usage.total, b->usage.total);
    bool total_first = *(const enum report_order *)context == REPORT_BY_TOTAL;
    if (by_total && (total_first || !by_self))
        return by_total;
    return by_self ?: COMPARE(a->row, b->row);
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

static void add_cost(struct table *table, const struct profile *profile, struct cost cost)
{
    table_add_real(table, profile_percent(profile, cost));
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

static void add_row(const struct profile *profile, const struct table *binaries,
                    const struct ranked_binary *item, struct table *table)
{
    add_cost(table, profile, item->usage.self);
    add_cost(table, profile, item->usage.total);
    for (size_t column = 0; column < BINARY_COLUMN_COUNT; column++) {
        const struct cell *cell = table_cell(binaries, item->row, column);
        if (cell->type == CELL_TEXT)
            table_add_text(table, table_text(binaries, cell));
        else if (cell->type == CELL_INTEGER)
            table_add_integer(table, cell->integer);
        else
            table_add_null(table);
    }
}

void report_binaries(const struct profile *profile, const struct table *binaries,
                     struct binaries_settings settings, struct table *table)
{
    const struct names *modules = &profile->modules;
    AUTO_FREE struct usage *by_module = NEW_ARRAY(struct usage, modules->list.count);
    sum_unnamed(profile, by_module);
    SCOPED(map) by_build_id = {0};
    for (uint32_t i = 0; i < modules->list.count; i++)
        map_put_pointer(&by_build_id, map_key_of_string(names_text(modules, i)), &by_module[i]);

    AUTO_FREE struct ranked_binary *items =
        NEW_ARRAY(struct ranked_binary, table_row_count(binaries));
    size_t count = 0;
    for (size_t row = 0; row < table_row_count(binaries); row++) {
        const char *build_id = text_at(binaries, row, BINARY_BUILD_ID);
        const struct usage *usage = map_get_pointer(&by_build_id, map_key_of_string(build_id));
        struct ranked_binary item = {.row = row};
        if (usage)
            item.usage = *usage;
        if (!settings.only_missing || is_missing_files(binaries, row, &item.usage))
            items[count++] = item;
    }
    qsort_r(items, count, sizeof *items, compare_ranked, &settings.order);

    size_t kept = table_apply_limit(table, count, settings.limit);
    add_columns(binaries, settings.only_missing, table);
    for (size_t i = 0; i < kept; i++)
        add_row(profile, binaries, &items[i], table);
}
