#include "collector/query/report.h"

#include "collector/query/folded.h"

struct ranked {
    const char *name, *module;
    struct cost self, total;
    size_t last_sample; /* The last that was added to total, counted from 1. */
};

/* People see the share, the cores of a clock and, for the main cost, the number of samples. */
static void add_cost_columns(struct table *table, const struct profile *profile, const char *kind)
{
    static const char *const names[] = {"percent", "cores", "count", "weight"};
    static const enum column_style styles[] = {COLUMN_PERCENT, COLUMN_DECIMAL, COLUMN_PLAIN,
                                               COLUMN_PLAIN};
    bool is_clock = profile_is_clock(profile), is_first = table->columns.count == 0;
    const char *headings[] = {*kind ? kind : "percent", is_clock ? "cores" : NULL,
                              is_first ? "samples" : NULL, is_clock ? NULL : "events"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE char *name = string_format("%s%s%s", kind, *kind ? "_" : "", names[i]);
        table_add_column(table, name, headings[i], styles[i]);
    }
}

static void add_cost(struct table *table, const struct profile *profile, struct cost cost)
{
    table_add_real(table, profile_percent(profile, cost));
    if (profile_is_clock(profile))
        table_add_real(table, profile_cores(profile, cost));
    else
        table_add_null(table);
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

static size_t apply_limit(struct table *table, size_t count, size_t limit)
{
    size_t kept = limit ? MIN(count, limit) : count;
    table->omitted_rows = count - kept;
    return kept;
}

static int compare_ranked(const void *left, const void *right, void *context)
{
    const struct ranked *a = left, *b = right;
    int by_self = cost_compare(a->self, b->self), by_total = cost_compare(a->total, b->total);
    if (by_total && (!by_self || *(enum report_order *)context == REPORT_BY_TOTAL))
        return by_total;
    if (by_self)
        return by_self;
    int by_name = strcmp(a->name, b->name);
    return by_name || !a->module ? by_name : strcmp(a->module, b->module);
}

/* Drops the items without samples, sorts the rest and returns their number. */
static size_t rank(struct ranked *items, size_t count, enum report_order order)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (items[i].total.count > 0)
            items[kept++] = items[i];
    qsort_r(items, kept, sizeof *items, compare_ranked, &order);
    return kept;
}

/* There is an item for each function, or else for each module. */
static void sum_frames(const struct profile *profile, bool by_module, struct ranked *items)
{
    const struct profile_function *functions = profile->functions.items;
    for (size_t i = 0; i < profile->samples.count; i++) {
        struct profile_sample sample = profile->samples.items[i];
        const uint32_t *frames = profile_frames(profile, sample.stack);
        uint32_t depth = profile->stacks.items[sample.stack].depth;
        for (uint32_t level = 0; level < depth; level++) {
            struct ranked *item =
                &items[by_module ? functions[frames[level]].module : frames[level]];
            if (level == 0)
                cost_add(&item->self, sample.cost);
            if (item->last_sample != i + 1)
                cost_add(&item->total, sample.cost);
            item->last_sample = i + 1;
        }
    }
}

static void report_frames(const struct profile *profile, bool by_module, enum report_order order,
                          size_t limit, struct table *table)
{
    size_t count = by_module ? profile->modules.list.count : profile->functions.count;
    AUTO_FREE struct ranked *items = NEW_ARRAY(struct ranked, count);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t module = by_module ? i : profile->functions.items[i].module;
        items[i].name = by_module ? "" : profile_function_name(profile, i);
        items[i].module = names_text(&profile->modules, module);
    }
    sum_frames(profile, by_module, items);
    count = apply_limit(table, rank(items, count, order), limit);

    add_cost_columns(table, profile, "self");
    add_cost_columns(table, profile, "total");
    if (!by_module)
        table_add_column(table, "function", "function", COLUMN_PLAIN);
    table_add_column(table, "module", "module", COLUMN_PLAIN);
    for (size_t i = 0; i < count; i++) {
        add_cost(table, profile, items[i].self);
        add_cost(table, profile, items[i].total);
        if (!by_module)
            table_add_text(table, items[i].name);
        table_add_text(table, items[i].module);
    }
}

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      struct table *table)
{
    report_frames(profile, false, order, limit, table);
}

void report_modules(const struct profile *profile, enum report_order order, size_t limit,
                    struct table *table)
{
    report_frames(profile, true, order, limit, table);
}

void report_groups(const struct profile *profile, const char *column_name, size_t limit,
                   struct table *table)
{
    size_t count = profile->groups.list.count;
    AUTO_FREE struct ranked *items = NEW_ARRAY(struct ranked, count);
    for (uint32_t i = 0; i < count; i++)
        items[i].name = names_text(&profile->groups, i);
    ARRAY_EACH (sample, profile->samples)
        cost_add(&items[sample->group].total, sample->cost);
    count = apply_limit(table, rank(items, count, REPORT_BY_TOTAL), limit);

    add_cost_columns(table, profile, "");
    table_add_column(table, column_name, column_name, COLUMN_PLAIN);
    for (size_t i = 0; i < count; i++) {
        add_cost(table, profile, items[i].total);
        if (*items[i].name)
            table_add_text(table, items[i].name);
        else
            table_add_null(table);
    }
}

static int compare_costs(const void *left, const void *right)
{
    const struct profile_sample *a = left, *b = right;
    return cost_compare(a->cost, b->cost);
}

/* Equal costs go by name from the leaf up, so that the order does not depend on stored ids. */
static int compare_samples(const void *left, const void *right, void *context)
{
    const struct profile *profile = context;
    const struct profile_sample *a = left, *b = right;
    int order = compare_costs(a, b);
    if (order)
        return order;
    const uint32_t *a_frames = profile_frames(profile, a->stack);
    const uint32_t *b_frames = profile_frames(profile, b->stack);
    uint32_t a_depth = profile->stacks.items[a->stack].depth;
    uint32_t b_depth = profile->stacks.items[b->stack].depth;
    for (uint32_t i = 0; !order && i < MIN(a_depth, b_depth); i++)
        if (a_frames[i] != b_frames[i])
            order = strcmp(profile_function_name(profile, a_frames[i]),
                           profile_function_name(profile, b_frames[i]));
    return order ? order : COMPARE(a_depth, b_depth);
}

/* Puts the first `shown` samples in order. Comparing names is slow, and most samples tie far below
 * those shown, so it is only done at the top. */
static void rank_samples(struct profile *profile, size_t shown)
{
    if (shown == 0)
        return;
    ARRAY_SORT(profile->samples, compare_costs);
    struct profile_sample *samples = profile->samples.items;
    size_t contenders = shown;
    while (contenders < profile->samples.count &&
           compare_costs(&samples[contenders], &samples[shown - 1]) == 0)
        contenders++;
    qsort_r(samples, contenders, sizeof *samples, compare_samples, profile);
}

void report_stacks(struct profile *profile, size_t limit, struct table *table)
{
    AUTO_FREE uint32_t *keys = NEW_ARRAY(uint32_t, profile->functions.count);
    SCOPED(names) names = {0};
    for (uint32_t i = 0; i < profile->functions.count; i++) {
        AUTO_FREE char *name = folded_copy_name(profile_function_name(profile, i));
        keys[i] = names_intern(&names, name);
    }
    profile_merge_stacks(profile, keys);
    size_t count = apply_limit(table, profile->samples.count, limit);
    rank_samples(profile, count);

    add_cost_columns(table, profile, "");
    table_add_column(table, "folded", "stack, outermost first", COLUMN_STACK);
    SCOPED_BUFFER folded = {0};
    for (size_t i = 0; i < count; i++) {
        const struct profile_sample *sample = &profile->samples.items[i];
        const uint32_t *frames = profile_frames(profile, sample->stack);
        folded.size = 0;
        for (uint32_t level = profile->stacks.items[sample->stack].depth; level-- > 0;) {
            buffer_append_string(&folded, names_text(&names, keys[frames[level]]));
            buffer_append_string(&folded, level ? ";" : "");
        }
        add_cost(table, profile, sample->cost);
        table_add_text(table, buffer_string(&folded));
    }
}
