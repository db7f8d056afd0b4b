#include "collector/query/reports/diff.h"

#include <math.h>

#include "collector/query/reports/columns.h"
#include "collector/query/reports/statistics.h"
#include "shared/base/clock.h"

/* A profile has hundreds of functions, so the customary two would find changes in any pair. */
#define LEAST_SCORE 3.3

enum {
    BASE,
    TO,
    SIDE_COUNT,
};

struct change {
    const char *name, *module;
    struct ratio rates[SIDE_COUNT], shares[SIDE_COUNT];
    double size;
};

struct changes {
    struct names names;
    ARRAY(struct change) list;
};

static void changes_deinit(struct changes *changes)
{
    names_deinit(&changes->names);
    ARRAY_FREE(changes->list);
}

static void add_side(struct changes *changes, const struct profile *profile, size_t side,
                     enum report_order cost)
{
    AUTO_FREE uint32_t *site_items = NEW_ARRAY(uint32_t, profile->sites.count);
    for (uint32_t i = 0; i < profile->sites.count; i++) {
        const struct profile_function *function =
            &profile->functions.items[profile_site_function(profile, i)];
        site_items[i] = names_intern(&changes->names, profile_site_name(profile, i));
        if (site_items[i] == changes->list.count)
            ARRAY_PUSH(changes->list, (struct change){profile_site_name(profile, i)});
        changes->list.items[site_items[i]].module = names_text(&profile->modules, function->module);
    }
    AUTO_FREE struct ranked *items = NEW_ARRAY(struct ranked, changes->list.count);
    ranked_sum(profile, site_items, items);
    for (size_t i = 0; i < changes->list.count; i++)
        changes->list.items[i].rates[side].cost =
            cost == REPORT_BY_SELF ? items[i].self : items[i].total;
}

static double growth(const struct ratio *sides)
{
    return ratio_value(sides[TO]) - ratio_value(sides[BASE]);
}

static void measure(struct change *change, const struct diff_report *report)
{
    for (size_t side = 0; side < SIDE_COUNT; side++) {
        const struct profile *profile = side == BASE ? report->base : report->to;
        struct cost cost = change->rates[side].cost;
        double typical = cost_sample_weight(profile->total);
        change->rates[side] = (struct ratio){cost, profile->seconds, typical};
        change->shares[side] = (struct ratio){cost, (double)profile->total.weight, typical};
    }
    change->size = fabs(growth(report->ranks_by_share ? change->shares : change->rates));
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    return COMPARE(b->size, a->size) ?: strcmp(a->name, b->name);
}

static void add_columns(struct table *table, bool is_clock)
{
    table_add_column(table, "base_cores", is_clock ? "base" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "to_cores", is_clock ? "to" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "change_cores", is_clock ? "+cores" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "change_rate", is_clock ? NULL : "+events/s", COLUMN_DECIMAL);
    table_add_column(table, "verdict", "", COLUMN_PLAIN);
    table_add_column(table, "base_percent", is_clock ? NULL : "base", COLUMN_PERCENT);
    table_add_column(table, "to_percent", is_clock ? NULL : "to", COLUMN_PERCENT);
    table_add_column(table, "change_percent", "+share", COLUMN_PERCENT);
    table_add_column(table, "share_verdict", "", COLUMN_PLAIN);
    static const char *const sums[] = {"base_count", "base_weight", "to_count", "to_weight"};
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        table_add_column(table, sums[i], NULL, COLUMN_PLAIN);
    table_add_column(table, "function", "function", COLUMN_PLAIN);
    table_add_column(table, "module", NULL, COLUMN_PLAIN);
}

static void add_verdict(struct table *table, const struct ratio *sides, bool are_shares)
{
    double score = statistics_score(sides[BASE], sides[TO], are_shares);
    table_add_text(table, fabs(score) < LEAST_SCORE ? "noise" : score > 0 ? "grew" : "shrank");
}

static void add_row(struct table *table, const struct profile *profile, const struct change *change)
{
    for (size_t side = 0; side < SIDE_COUNT; side++)
        cells_add_cores(table, profile, ratio_value(change->rates[side]), 1);
    cells_add_cores(table, profile, growth(change->rates), 1);
    table_add_real(table, growth(change->rates));
    add_verdict(table, change->rates, false);
    for (size_t side = 0; side < SIDE_COUNT; side++)
        table_add_real(table, 100 * ratio_value(change->shares[side]));
    table_add_real(table, 100 * growth(change->shares));
    add_verdict(table, change->shares, true);
    for (size_t side = 0; side < SIDE_COUNT; side++) {
        table_add_integer(table, (int64_t)change->rates[side].cost.count);
        table_add_integer(table, (int64_t)change->rates[side].cost.weight);
    }
    table_add_text(table, change->name);
    table_add_text(table, change->module);
}

void diff_report(const struct diff_report *report, struct table *table)
{
    add_columns(table, profile_is_clock(report->to));
    if (report->base->total.count == 0 || report->to->total.count == 0)
        return;
    SCOPED(changes) changes = {0};
    add_side(&changes, report->base, BASE, report->cost);
    add_side(&changes, report->to, TO, report->cost);
    size_t count = 0;
    ARRAY_EACH (change, changes.list) {
        measure(change, report);
        if (change->rates[BASE].cost.count > 0 || change->rates[TO].cost.count > 0)
            changes.list.items[count++] = *change;
    }
    changes.list.count = count;
    ARRAY_SORT(changes.list, compare_changes);
    count = table_apply_limit(table, count, report->limit);
    for (size_t i = 0; i < count; i++)
        add_row(table, report->to, &changes.list.items[i]);
}
