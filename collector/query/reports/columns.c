#include "collector/query/reports/columns.h"

#include "shared/base/clock.h"

/* People see the share, the cores of a clock and, for the main cost, the number of samples. */
void columns_add_cost(struct table *table, const struct profile *profile, const char *kind)
{
    static const char *const names[] = {"percent", "cores", "count", "weight"};
    static const enum column_style styles[] = {COLUMN_PERCENT, COLUMN_DECIMAL, COLUMN_PLAIN,
                                               COLUMN_PLAIN};
    bool is_clock = profile_is_clock(profile), is_first = table->columns.count < COUNT_OF(names);
    const char *headings[] = {*kind ? kind : "percent", is_clock ? "cores" : NULL,
                              is_first ? "samples" : NULL, is_clock ? NULL : "events"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE char *name = string_format("%s%s%s", kind, *kind ? "_" : "", names[i]);
        table_add_column(table, name, headings[i], styles[i]);
    }
}

void cells_add_cost(struct table *table, const struct profile *profile, struct cost cost)
{
    table_add_real(table, profile_percent(profile, cost));
    if (profile_is_clock(profile))
        table_add_real(table, profile_cores(profile, cost));
    else
        table_add_null(table);
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

void cells_add_cores(struct table *table, const struct profile *profile, double weight,
                     double seconds)
{
    if (profile_is_clock(profile) && seconds > 0)
        table_add_real(table, weight / NS_PER_S / seconds);
    else
        table_add_null(table);
}

void cells_add_percent(struct table *table, uint64_t part, uint64_t whole)
{
    if (whole > 0)
        table_add_real(table, 100.0 * (double)part / (double)whole);
    else
        table_add_null(table);
}

void cells_add_name(struct table *table, const char *name)
{
    if (*name)
        table_add_text(table, name);
    else
        table_add_null(table);
}
