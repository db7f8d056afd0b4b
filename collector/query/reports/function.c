#include "collector/query/reports/function.h"

#include "collector/query/reports/columns.h"

/* For each site, whether it is in the function. The caller frees them. */
static bool *find_sites(const struct profile *profile, const char *function)
{
    bool *is_in = NEW_ARRAY(bool, profile->sites.count);
    for (uint32_t i = 0; i < profile->sites.count; i++)
        is_in[i] = !function || strcmp(profile_site_name(profile, i), function) == 0;
    return is_in;
}

/* The neighbouring function in one stack, or if it ends there functions.count, plus the ending if
 * it was cut. */
static size_t find_neighbour(const struct profile *profile, uint32_t stack, const bool *is_in,
                             enum neighbours side)
{
    const struct profile_node *nodes = profile->nodes.items;
    enum stack_ending ending = nodes[stack].ending;
    uint32_t neighbour = 0;
    for (uint32_t node = stack, inner = 0; node; inner = node, node = nodes[node].parent) {
        if (is_in[nodes[node].site])
            neighbour = side == NEIGHBOURS_CALLERS ? nodes[node].parent : inner;
        if (is_in[nodes[node].site] && side == NEIGHBOURS_CALLEES)
            break;
    }
    if (neighbour)
        return profile_site_function(profile, nodes[neighbour].site);
    bool is_cut = side == NEIGHBOURS_CALLERS && profile_cut_marks[ending];
    return profile->functions.count + (is_cut ? ending : 0);
}

void report_neighbours(const struct profile *profile, const char *function, enum neighbours side,
                       size_t limit, struct table *table)
{
    size_t count = profile->functions.count;
    AUTO_FREE struct ranked *items = NEW_ARRAY(struct ranked, count + ENDING_COUNT);
    for (uint32_t i = 0; i < count; i++)
        items[i] =
            (struct ranked){profile_function_name(profile, i),
                            names_text(&profile->modules, profile->functions.items[i].module)};
    for (size_t ending = 0; ending < ENDING_COUNT; ending++)
        items[count + ending] = (struct ranked){profile_cut_marks[ending], ""};
    items[count] = (struct ranked){side == NEIGHBOURS_CALLERS ? "[root]" : "[self]", ""};
    AUTO_FREE bool *is_in = find_sites(profile, function);
    ARRAY_EACH (sample, profile->samples)
        cost_add(&items[find_neighbour(profile, sample->stack, is_in, side)].total, sample->cost);
    count =
        table_apply_limit(table, ranked_sort(items, count + ENDING_COUNT, REPORT_BY_TOTAL), limit);

    columns_add_cost(table, profile, "");
    table_add_column(table, "share", "share", COLUMN_PERCENT);
    table_add_column(table, "function", side == NEIGHBOURS_CALLERS ? "caller" : "callee",
                     COLUMN_PLAIN);
    table_add_column(table, "module", "module", COLUMN_PLAIN);
    for (size_t i = 0; i < count; i++) {
        cells_add_cost(table, profile, items[i].total);
        cells_add_percent(table, items[i].total.weight, profile->kept.weight);
        table_add_text(table, items[i].name);
        cells_add_name(table, items[i].place);
    }
}

/* Makes an item for each line. Item 0 takes the sites of other functions. */
static size_t number_lines(const struct profile *profile, const bool *is_in, uint32_t *site_items,
                           struct ranked *items)
{
    SCOPED(map) numbers = {0};
    for (uint32_t i = 0; i < profile->sites.count; i++) {
        if (!is_in[i])
            continue;
        const struct profile_site *site = &profile->sites.items[i];
        uint64_t name = profile->functions.items[site->function].name;
        uint64_t *number = map_slot(&numbers, MAP_KEY(name << 32 | site->file, site->line));
        site_items[i] = (uint32_t)(*number = *number ?: numbers.count);
        items[*number] = (struct ranked){profile_site_name(profile, i),
                                         names_text(&profile->files, site->file), site->line};
    }
    return numbers.count;
}

void report_lines(const struct profile *profile, const char *function, enum report_order order,
                  size_t limit, struct table *table)
{
    AUTO_FREE bool *is_in = find_sites(profile, function);
    AUTO_FREE uint32_t *site_items = NEW_ARRAY(uint32_t, profile->sites.count);
    AUTO_FREE struct ranked *items = NEW_ARRAY(struct ranked, profile->sites.count + 1);
    size_t count = number_lines(profile, is_in, site_items, items);
    ranked_sum(profile, site_items, items);
    count = table_apply_limit(table, ranked_sort(items + 1, count, order), limit);

    columns_add_cost(table, profile, "self");
    columns_add_cost(table, profile, "total");
    table_add_column(table, "function", function ? NULL : "function", COLUMN_PLAIN);
    table_add_column(table, "line", "line", COLUMN_PLAIN);
    table_add_column(table, "file", "file", COLUMN_PATH);
    for (const struct ranked *item = items + 1; item <= items + count; item++) {
        cells_add_cost(table, profile, item->self);
        cells_add_cost(table, profile, item->total);
        table_add_text(table, item->name);
        if (item->line)
            table_add_integer(table, item->line);
        else
            table_add_null(table);
        cells_add_name(table, item->place);
    }
}
