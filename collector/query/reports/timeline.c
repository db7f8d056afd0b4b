/* Changes are found by binary segmentation: split the steps where the two parts differ most, and if
 * that is well beyond noise, go on in each part. */
#include "collector/query/reports/timeline.h"

#include <math.h>

#include "collector/query/reports/columns.h"
#include "collector/query/reports/statistics.h"

#define LEAST_SCORE 4.5 /* High, because it is the best of many splits. */
#define LEAST_FACTOR 1.25

enum {
    BAR_WIDTH = 20,
    LEAST_STEPS_FOR_JITTER = 6,
};

struct series {
    ARRAY(struct point {
        struct ratio rate;
        size_t step;
        int change; /* Its sign. */
    })
    points;        /* The steps that were watched. */
    double jitter; /* How far the rate strays from step to step anyway. */
};

static void series_deinit(struct series *series)
{
    ARRAY_FREE(series->points);
}

static double measure_jitter(const struct series *series)
{
    size_t count = series->points.count;
    if (count < LEAST_STEPS_FOR_JITTER)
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

/* A change must stand out from both sampling noise and jitter. */
static double judge(const struct series *series, struct ratio before, struct ratio after,
                    size_t before_steps, size_t after_steps)
{
    double a = ratio_value(before), b = ratio_value(after);
    double score = fabs(statistics_score(before, after, false));
    double error = series->jitter * sqrt(1.0 / (double)before_steps + 1.0 / (double)after_steps);
    if (fmax(a, b) < LEAST_FACTOR * fmin(a, b) || score < LEAST_SCORE ||
        fabs(b - a) < LEAST_SCORE * error)
        return 0;
    return (b - a) / sqrt(1 / before.denominator + 1 / after.denominator);
}

/* Marks the best split of the points, and returns it, or 0. */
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
            {whole.cost.count - before.cost.count, whole.cost.weight - before.cost.weight},
            whole.denominator - before.denominator,
            whole.sample_weight};
        double strength = judge(series, before, after, split - begin, end - split);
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
    /* A change in the middle of a step shows twice. */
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

static void add_columns(const struct timeline_report *report, struct table *table)
{
    table_add_column(table, "time", "time", COLUMN_MOMENT);
    table_add_column(table, "duration", NULL, COLUMN_PLAIN);
    columns_add_cost(table, report->profile, "total");
    size_t first_self = table->columns.count;
    columns_add_cost(table, report->profile, "self");
    for (size_t i = first_self; i < table->columns.count; i++)
        if (i > first_self || !report->has_function)
            string_replace(&table->columns.items[i].heading, NULL);
    table_add_column(table, "change", "change", COLUMN_PLAIN);
    if (report->has_bars)
        table_add_column(table, "bar", "", COLUMN_PLAIN);
}

static void add_bar(struct table *table, double fraction)
{
    char bar[BAR_WIDTH];
    memset(bar, '#', sizeof bar);
    table_add_text_n(table, bar, (size_t)ceil(fraction * BAR_WIDTH));
}

void timeline_report(const struct timeline_report *report, struct table *table)
{
    const struct profile *profile = report->profile;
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

    add_columns(report, table);
    for (size_t i = count - table_apply_limit(table, count, report->limit); i < count; i++) {
        table_add_integer(table, steps[i].time);
        table_add_integer(table, profile->step_s);
        add_cost(table, profile, &steps[i], steps[i].kept);
        add_cost(table, profile, &steps[i], report->has_function ? steps[i].self : steps[i].kept);
        cells_add_name(table, by_step[i].change > 0 ? "rose" : by_step[i].change ? "fell" : "");
        if (report->has_bars)
            add_bar(table, highest > 0 ? ratio_value(by_step[i].rate) / highest : 0);
    }
}
