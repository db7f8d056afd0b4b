/* Changes of level are found by binary segmentation. The steps are split at the point where the two
 * parts differ most. If that difference is well beyond noise, the point is marked and each part is
 * searched in the same way. */
#include "collector/query/reports/timeline.h"

#include <math.h>

#include "collector/query/reports/costs.h"

#define MIN_Z_SCORE 4.5 /* This is high because the best of many splits is tested. */
#define MIN_FACTOR 1.25

enum {
    BAR_WIDTH = 20,
    MIN_STEPS_FOR_JITTER = 6,
};

struct series {
    ARRAY(struct point {
        struct ratio rate;
        size_t step;
        int change; /* 1 if the level rose at this step, -1 if it fell, and otherwise 0. */
    })
    points;        /* One for each step in which an agent was sampling. */
    double jitter; /* The standard deviation of the rate when its level does not change. */
};

static void series_deinit(struct series *series)
{
    ARRAY_FREE(series->points);
}

static double measure_jitter(const struct series *series)
{
    size_t count = series->points.count;
    if (count < MIN_STEPS_FOR_JITTER)
        return 0;
    AUTO_FREE double *moves = NEW_ARRAY(double, count - 1);
    for (size_t i = 1; i < count; i++)
        moves[i - 1] = ratio_value(series->points.items[i].rate) -
                       ratio_value(series->points.items[i - 1].rate);
    return statistics_spread(moves, count - 1, 0) / M_SQRT2;
}

static void ratio_add(struct ratio *sum, struct ratio part)
{
    cost_add(&sum->cost, part.cost);
    sum->denominator += part.denominator;
    sum->sample_weight = part.sample_weight;
}

/* Returns 0 unless the rates before and after a split differ by MIN_FACTOR, and by much more than
 * both sampling noise and jitter. Otherwise it returns a score for comparing splits, which is
 * positive if the rate rose. */
static double change_strength(const struct series *series, struct ratio before, struct ratio after,
                              size_t before_steps, size_t after_steps)
{
    double a = ratio_value(before), b = ratio_value(after);
    double score = fabs(statistics_z_score(before, after, false));
    double error = series->jitter * sqrt(1.0 / (double)before_steps + 1.0 / (double)after_steps);
    if (fmax(a, b) < MIN_FACTOR * fmin(a, b) || score < MIN_Z_SCORE ||
        fabs(b - a) < MIN_Z_SCORE * error)
        return 0;
    return (b - a) / sqrt(1 / before.denominator + 1 / after.denominator);
}

/* Marks the strongest change among the points from begin to end. Returns its index, or 0 if there
 * is no change. */
static size_t mark_change(struct series *series, size_t begin, size_t end)
{
    struct point *points = series->points.items;
    struct ratio whole = {0}, before = {0};
    for (size_t i = begin; i < end; i++)
        ratio_add(&whole, points[i].rate);
    size_t best = 0;
    double best_strength = 0;
    for (size_t split = begin + 1; split < end; split++) {
        ratio_add(&before, points[split - 1].rate);
        struct ratio after = {
            .cost.count = whole.cost.count - before.cost.count,
            .cost.weight = whole.cost.weight - before.cost.weight,
            .denominator = whole.denominator - before.denominator,
            .sample_weight = whole.sample_weight,
        };
        double strength = change_strength(series, before, after, split - begin, end - split);
        if (fabs(strength) > fabs(best_strength)) {
            best = split;
            best_strength = strength;
        }
    }
    if (best)
        points[best].change = best_strength > 0 ? 1 : -1;
    return best;
}

static void mark_changes(struct series *series)
{
    size_t count = series->points.count;
    struct point *points = series->points.items;
    for (size_t begin = 0, end = count; begin < count;) {
        size_t split = mark_change(series, begin, end);
        if (!split)
            begin = end;
        for (end = begin + 1; end < count && !points[end].change;)
            end++;
    }
    /* A change in the middle of a step is found at both ends of that step, so the second mark is
     * removed. */
    for (size_t i = count; i-- > 1;)
        if (points[i].change == points[i - 1].change)
            points[i].change = 0;
}

static void add_cost(struct table *table, const struct profile *profile,
                     const struct profile_group *step, struct cost cost)
{
    if (step->whole.weight == 0 && step->seconds > 0)
        table_add_real(table, 0);
    else
        cells_add_percent(table, cost.weight, step->whole.weight);
    cells_add_cores(table, profile, (double)cost.weight, step->seconds);
    table_add_integer(table, (int64_t)cost.count);
    table_add_integer(table, (int64_t)cost.weight);
}

static void add_columns(const struct profile *profile, struct timeline_settings settings,
                        struct table *table)
{
    table_add_column(table, "time", "time", COLUMN_TIME);
    table_add_column(table, "duration", NULL, COLUMN_PLAIN);
    columns_add_cost(table, profile, "total");
    size_t first_self = table->columns.count;
    columns_add_cost(table, profile, "self");
    for (size_t i = first_self; i < table->columns.count; i++)
        if (i > first_self || !settings.has_function)
            string_replace(&table->columns.items[i].heading, NULL);
    table_add_column(table, "change", "change", COLUMN_PLAIN);
    if (settings.has_bars)
        table_add_column(table, "bar", "", COLUMN_PLAIN);
}

static void add_bar(struct table *table, double fraction)
{
    char bar[BAR_WIDTH];
    memset(bar, '#', sizeof bar);
    table_add_text_n(table, bar, (size_t)ceil(fraction * BAR_WIDTH));
}

void report_timeline(const struct profile *profile, struct timeline_settings settings,
                     struct table *table)
{
    const struct profile_group *steps = profile->groups.items;
    size_t count = profile->why_empty ? 0 : profile->groups.count;
    SCOPED(series) series = {0};
    double highest = 0;
    for (size_t i = 0; i < count; i++) {
        struct ratio rate = {steps[i].kept, steps[i].seconds, cost_sample_weight(profile->kept)};
        if (rate.denominator > 0)
            ARRAY_PUSH(series.points, (struct point){rate, i});
        highest = fmax(highest, ratio_value(rate));
    }
    series.jitter = measure_jitter(&series);
    mark_changes(&series);
    AUTO_FREE struct point *by_step = NEW_ARRAY(struct point, count);
    ARRAY_EACH (point, series.points)
        by_step[point->step] = *point;

    add_columns(profile, settings, table);
    for (size_t i = count - table_apply_limit(table, count, settings.limit); i < count; i++) {
        table_add_integer(table, steps[i].time);
        table_add_integer(table, profile->step_s);
        add_cost(table, profile, &steps[i], steps[i].kept);
        add_cost(table, profile, &steps[i], settings.has_function ? steps[i].self : steps[i].kept);
        if (by_step[i].change)
            table_add_text(table, by_step[i].change > 0 ? "rose" : "fell");
        else
            table_add_null(table);
        if (settings.has_bars)
            add_bar(table, highest > 0 ? ratio_value(by_step[i].rate) / highest : 0);
    }
}
