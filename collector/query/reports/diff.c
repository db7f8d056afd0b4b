#include "collector/query/reports/diff.h"

#include <math.h>

#include "collector/query/reports/costs.h"

/* A change counts as real from this many standard errors on. A profile has hundreds of functions,
 * so the usual threshold of two would find false changes between any two profiles. */
#define MIN_Z_SCORE 3.3

enum {
    BASE,
    TO,
    PROFILE_COUNT,
};

/* One function's cost in the two profiles. Its arrays are indexed by BASE and TO. */
struct change {
    const char *name, *module;
    struct ratio rates[PROFILE_COUNT], shares[PROFILE_COUNT];
    /* The absolute change, by which the rows are ranked. */
    double magnitude;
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

static void add_profile(struct changes *changes, const struct profile *profile, size_t which,
                        enum report_order cost)
{
    AUTO_FREE uint32_t *site_rows = NEW_ARRAY(uint32_t, profile->sites.count);
    for (uint32_t i = 0; i < profile->sites.count; i++) {
        const struct profile_function *function =
            &profile->functions.items[profile_site_function(profile, i)];
        site_rows[i] = names_intern(&changes->names, profile_site_name(profile, i));
        if (site_rows[i] == changes->list.count)
            ARRAY_PUSH(changes->list, (struct change){profile_site_name(profile, i)});
        changes->list.items[site_rows[i]].module = names_text(&profile->modules, function->module);
    }
    AUTO_FREE struct ranked_row *items = NEW_ARRAY(struct ranked_row, changes->list.count);
    ranked_sum(profile, site_rows, items);
    for (size_t i = 0; i < changes->list.count; i++)
        changes->list.items[i].rates[which].cost =
            cost == REPORT_BY_SELF ? items[i].self : items[i].total;
}

static double growth(const struct ratio *pair)
{
    return ratio_value(pair[TO]) - ratio_value(pair[BASE]);
}

static void measure(struct change *change, const struct profile *base, const struct profile *to,
                    bool by_share)
{
    for (size_t which = 0; which < PROFILE_COUNT; which++) {
        const struct profile *profile = which == BASE ? base : to;
        struct cost cost = change->rates[which].cost;
        double typical = cost_sample_weight(profile->total);
        change->rates[which] = (struct ratio){cost, profile->seconds, typical};
        change->shares[which] = (struct ratio){cost, (double)profile->total.weight, typical};
    }
    change->magnitude = fabs(growth(by_share ? change->shares : change->rates));
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    return COMPARE(b->magnitude, a->magnitude) ?: strcmp(a->name, b->name);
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

static void add_verdict(struct table *table, const struct ratio *pair, bool are_shares)
{
    double score = statistics_z_score(pair[BASE], pair[TO], are_shares);
    if (fabs(score) < MIN_Z_SCORE)
        table_add_text(table, "noise");
    else
        table_add_text(table, score > 0 ? "grew" : "shrank");
}

static void add_row(struct table *table, const struct profile *profile, const struct change *change)
{
    for (size_t which = 0; which < PROFILE_COUNT; which++)
        cells_add_cores(table, profile, ratio_value(change->rates[which]), 1);
    cells_add_cores(table, profile, growth(change->rates), 1);
    table_add_real(table, growth(change->rates));
    add_verdict(table, change->rates, false);
    for (size_t which = 0; which < PROFILE_COUNT; which++)
        table_add_real(table, 100 * ratio_value(change->shares[which]));
    table_add_real(table, 100 * growth(change->shares));
    add_verdict(table, change->shares, true);
    for (size_t which = 0; which < PROFILE_COUNT; which++) {
        table_add_integer(table, (int64_t)change->rates[which].cost.count);
        table_add_integer(table, (int64_t)change->rates[which].cost.weight);
    }
    table_add_text(table, change->name);
    table_add_text(table, change->module);
}

void report_diff(const struct profile *base, const struct profile *to,
                 struct diff_settings settings, struct table *table)
{
    add_columns(table, profile_is_clock(to));
    if (base->total.count == 0 || to->total.count == 0)
        return;
    SCOPED(changes) changes = {0};
    add_profile(&changes, base, BASE, settings.cost);
    add_profile(&changes, to, TO, settings.cost);
    size_t count = 0;
    ARRAY_EACH (change, changes.list) {
        measure(change, base, to, settings.ranks_by_share);
        if (change->rates[BASE].cost.count > 0 || change->rates[TO].cost.count > 0)
            changes.list.items[count++] = *change;
    }
    changes.list.count = count;
    ARRAY_SORT(changes.list, compare_changes);
    count = table_apply_limit(table, count, settings.limit);
    for (size_t i = 0; i < count; i++)
        add_row(table, to, &changes.list.items[i]);
}
