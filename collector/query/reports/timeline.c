/* Shows a cost over time, and marks the steps at which it moved to a new level. Those are found by
 * binary segmentation: the steps are split where the two parts differ most. If that difference is
 * well beyond noise, the point is marked and each part is searched in the same way. */
#include <inttypes.h>
#include <math.h>

#include "collector/query/reports/costs.h"
#include "collector/query/reports/ranking.h"

#define MIN_Z_SCORE 4.5 /* This is high because the best of many candidate points is tested. */
#define MIN_FACTOR 1.25

enum {
    DEFAULT_STEPS = 40,
    MIN_STEPS_FOR_JITTER = 6,
};

/* One interval of the timeline in which an agent was sampling. */
struct point {
    struct ratio rate;
    int change; /* 1 if the cost rose to a new level here, -1 if it fell, and otherwise 0. */
};

/* Estimates the rate's ordinary standard deviation, from the differences between neighbours. */
static double measure_jitter(const struct point *points, size_t count)
{
    if (count < MIN_STEPS_FOR_JITTER)
        return 0;
    AUTO_FREE double *moves = NEW_ARRAY(double, count - 1);
    for (size_t i = 1; i < count; i++)
        moves[i - 1] = ratio_value(points[i].rate) - ratio_value(points[i - 1].rate);
    return statistics_spread(moves, count - 1, 0) / M_SQRT2;
}

/* Adds a part to the sum if `sign` is 1, and takes it out again if it is -1. The variance per
 * weight is the mean over the time that the sum covers. */
static void combine_thinning(struct ratio *sum, struct ratio part, double sign)
{
    struct uncertainty *thinning = &sum->thinning;
    double share = sign * part.denominator / (sum->denominator + sign * part.denominator);
    thinning->variance = fmax(thinning->variance + sign * part.thinning.variance, 0);
    thinning->variance_per_weight +=
        share * (part.thinning.variance_per_weight - thinning->variance_per_weight);
}

static void ratio_add(struct ratio *sum, struct ratio part)
{
    combine_thinning(sum, part, 1);
    cost_add(&sum->cost, part.cost);
    sum->denominator += part.denominator;
    sum->sample_weight = part.sample_weight;
}

/* Scores a point in time as a change of level. The score is positive if the rate rose. It is 0
 * unless the rates before and after differ by MIN_FACTOR, and by much more than both sampling noise
 * and `jitter`, the rate's ordinary variation. */
static double change_strength(double jitter, struct ratio before, struct ratio after,
                              size_t before_steps, size_t after_steps)
{
    double a = ratio_value(before), b = ratio_value(after);
    double score = fabs(statistics_z_score(before, after, false));
    double error = jitter * sqrt(1.0 / (double)before_steps + 1.0 / (double)after_steps);
    if (fmax(a, b) < MIN_FACTOR * fmin(a, b) || score < MIN_Z_SCORE ||
        fabs(b - a) < MIN_Z_SCORE * error)
        return 0;
    return (b - a) / sqrt(1 / before.denominator + 1 / after.denominator);
}

/* Marks the point in [begin, end) where the rate changes most, and returns whether one does. */
static bool mark_change(struct point *points, size_t begin, size_t end, double jitter)
{
    struct ratio whole = {0}, before = {0};
    for (size_t i = begin; i < end; i++)
        ratio_add(&whole, points[i].rate);
    size_t best = 0;
    double best_strength = 0;
    for (size_t split = begin + 1; split < end; split++) {
        ratio_add(&before, points[split - 1].rate);
        struct ratio after = whole;
        combine_thinning(&after, before, -1);
        after.cost.count -= before.cost.count;
        after.cost.weight -= before.cost.weight;
        after.denominator -= before.denominator;
        double strength = change_strength(jitter, before, after, split - begin, end - split);
        if (fabs(strength) > fabs(best_strength)) {
            best = split;
            best_strength = strength;
        }
    }
    if (best)
        points[best].change = best_strength > 0 ? 1 : -1;
    return best != 0;
}

static void mark_changes(struct point *points, size_t count)
{
    double jitter = measure_jitter(points, count);
    for (size_t begin = 0, end = count; begin < count;) {
        if (!mark_change(points, begin, end, jitter))
            begin = end;
        for (end = begin + 1; end < count && !points[end].change;)
            end++;
    }
    /* A change in the middle of an interval marks that interval and the next. Keep only the
     * first. */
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
    cells_add_sums(table, cost);
}

static void add_errors(struct table *table, const struct profile *profile,
                       const struct profile_group *step, bool has_function)
{
    double self = has_function ? step->variance.self : step->variance.kept;
    cells_add_uncertainty(table, uncertainty_of(profile, step, step->variance.kept),
                          step->whole.weight);
    cells_add_uncertainty(table, uncertainty_of(profile, step, self), step->whole.weight);
}

void report_timeline(const struct profile *profile, const struct report_request *request,
                     struct table *table)
{
    static const char *const change_names[] = {"fell", "", "rose"};
    static const char full_bar[] = "####################";
    const struct profile_group *steps = profile->groups.items;
    size_t count = profile->why_empty ? 0 : profile->groups.count, point_count = 0;
    AUTO_FREE struct point *points = NEW_ARRAY(struct point, count);
    double highest = 0;
    for (size_t i = 0; i < count; i++) {
        struct ratio rate = {steps[i].kept, steps[i].seconds, cost_sample_weight(profile->kept),
                             uncertainty_of(profile, &steps[i], steps[i].variance.kept)};
        if (rate.denominator > 0)
            points[point_count++].rate = rate;
        highest = fmax(highest, ratio_value(rate));
    }
    mark_changes(points, point_count);

    table_add_column(table, "time", "time", COLUMN_TIME);
    table_add_column(table, "duration", NULL, COLUMN_PLAIN);
    columns_add_cost(table, profile, "total");
    size_t first_self = table->columns.count;
    columns_add_cost(table, profile, "self");
    for (size_t i = first_self; i < table->columns.count; i++)
        if (i > first_self || !request->function)
            string_replace(&table->columns.items[i].heading, NULL);
    table_add_column(table, "change", "change", COLUMN_PLAIN);
    if (request->format == RENDER_TABLE)
        table_add_column(table, "bar", "", COLUMN_PLAIN);
    columns_add_error(table, profile, "total");
    columns_add_error(table, profile, "self");

    size_t first_shown = count - table_apply_limit(table, count, request->limit);
    for (size_t i = 0, next = 0; i < count; i++) {
        /* `points` has entries only for the intervals in which an agent was sampling. */
        struct point point = steps[i].seconds > 0 ? points[next++] : (struct point){0};
        if (i < first_shown)
            continue;
        table_add_integer(table, steps[i].time);
        table_add_integer(table, profile->step_s);
        add_cost(table, profile, &steps[i], steps[i].kept);
        add_cost(table, profile, &steps[i], request->function ? steps[i].self : steps[i].kept);
        table_add_text_or_null(table, change_names[point.change + 1]);
        double fraction = highest > 0 ? ratio_value(point.rate) / highest : 0;
        if (request->format == RENDER_TABLE)
            table_add_text_n(table, full_bar, (size_t)ceil(fraction * (double)strlen(full_bar)));
        if (profile->is_thinned)
            add_errors(table, profile, &steps[i], request->function != NULL);
    }
}

bool handle_timeline(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    struct profile_request shape = {.detail = PROFILE_SUMS};
    shape.time_steps = request->steps ?: DEFAULT_STEPS;
    shape.step_s = request->step_s;
    const struct profile *profile = report_load(context, shape, err);
    if (!profile)
        return false;
    if (request->step_s && profile->step_s > request->step_s)
        report_note(context,
                    "a step is %" PRId64
                    " s, so that it holds whole buckets and there are at most %d",
                    profile->step_s, PROFILE_MAX_STEPS);
    report_timeline(profile, request, &context->table);
    return true;
}
