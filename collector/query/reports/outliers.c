/* What is usual is the median over the groups, so that outliers do not shift it. To count, a
 * difference must be large, beyond sampling noise, and beyond the spread among the groups. */
#include "collector/query/reports/outliers.h"

#include <math.h>

#include "collector/query/reports/columns.h"
#include "collector/query/reports/statistics.h"

#define LEAST_LOAD_FACTOR 1.5
#define LEAST_EXCESS_SHARE 0.1
#define LEAST_SCORE 3.5

struct member {
    const char *name;
    const struct profile_group *group;
    double load_factor;   /* Over the usual load. */
    const char *function; /* The one whose share is furthest above its usual share. */
    double share, usual_share;
    double oddness; /* 1 is just large enough. */
    bool is_outlier;
};

struct usual {
    double median, spread;
};

struct leaf {
    uint32_t name, group;
    struct cost cost;
};

static struct usual find_usual(double *values, size_t count)
{
    double median = statistics_median(values, count);
    return (struct usual){median, statistics_spread(values, count, median)};
}

/* The noise is that which the member's samples would have if it were usual. */
static void judge(struct member *member, double oddness, struct ratio own, struct usual usual)
{
    double gap = fabs(ratio_value(own) - usual.median);
    double noise = sqrt(fmax(usual.median, ratio_value(own)) * own.sample_weight / own.denominator);
    member->oddness = fmax(member->oddness, oddness);
    member->is_outlier |= oddness >= 1 && gap >= LEAST_SCORE * fmax(noise, usual.spread);
}

static struct ratio load_of(const struct member *member)
{
    const struct profile_group *group = member->group;
    return (struct ratio){group->kept, group->seconds, cost_sample_weight(group->whole)};
}

static void compare_loads(struct member *members, size_t count, double *values)
{
    size_t watched = 0;
    for (size_t i = 0; i < count; i++)
        if (members[i].group->whole.count > 0 && members[i].group->seconds > 0)
            values[watched++] = ratio_value(load_of(&members[i]));
    struct usual usual = find_usual(values, watched);
    for (struct member *member = members; member < members + count; member++) {
        struct ratio load = load_of(member);
        if (member->group->whole.count == 0 || load.denominator <= 0)
            continue;
        member->load_factor =
            ratio_value(load) == usual.median ? 1 : ratio_value(load) / usual.median;
        judge(member, fabs(log(member->load_factor)) / log(LEAST_LOAD_FACTOR), load, usual);
    }
}

static struct ratio share_of(const struct leaf *leaf, const struct member *members)
{
    struct cost whole = members[leaf->group].group->whole;
    return (struct ratio){leaf->cost, (double)whole.weight, cost_sample_weight(whole)};
}

/* The leaves are those of one function. It has a share of 0 in the other sampled groups. */
static void compare_function(const char *name, const struct leaf *leaves, size_t count,
                             struct member *members, size_t sampled, double *values)
{
    struct usual usual = {0};
    if (count * 2 >= sampled) {
        for (size_t i = 0; i < sampled; i++)
            values[i] = i < count ? ratio_value(share_of(&leaves[i], members)) : 0;
        usual = find_usual(values, sampled);
    }
    for (const struct leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        struct member *member = &members[leaf->group];
        struct ratio share = share_of(leaf, members);
        double excess = ratio_value(share) - usual.median;
        if (excess <= 0)
            continue;
        judge(member, excess / LEAST_EXCESS_SHARE, share, usual);
        double so_far = member->share - member->usual_share;
        if (excess > so_far || (excess == so_far && strcmp(name, member->function) < 0)) {
            member->function = name;
            member->share = ratio_value(share);
            member->usual_share = usual.median;
        }
    }
}

static int compare_leaves(const void *left, const void *right)
{
    const struct leaf *a = left, *b = right;
    return COMPARE(a->name, b->name) ?: COMPARE(a->group, b->group);
}

static void compare_functions(const struct profile *profile, struct member *members, double *values)
{
    AUTO_FREE struct leaf *leaves = NEW_ARRAY(struct leaf, profile->samples.count);
    size_t count = 0, merged = 0, sampled = 0;
    ARRAY_EACH (sample, profile->samples) {
        uint32_t function =
            profile_site_function(profile, profile->nodes.items[sample->stack].site);
        leaves[count++] =
            (struct leaf){profile->functions.items[function].name, sample->group, sample->cost};
    }
    qsort(leaves, count, sizeof *leaves, compare_leaves);
    for (size_t i = 0; i < count; i++) {
        if (merged > 0 && compare_leaves(&leaves[merged - 1], &leaves[i]) == 0)
            cost_add(&leaves[merged - 1].cost, leaves[i].cost);
        else
            leaves[merged++] = leaves[i];
    }
    ARRAY_EACH (group, profile->groups)
        sampled += group->whole.count > 0;
    for (size_t begin = 0, end = 0; begin < merged; begin = end) {
        while (end < merged && leaves[end].name == leaves[begin].name)
            end++;
        compare_function(names_text(&profile->names, leaves[begin].name), leaves + begin,
                         end - begin, members, sampled, values);
    }
}

static int compare_members(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    return COMPARE(b->is_outlier, a->is_outlier)  ?: COMPARE(b->oddness, a->oddness)
                                                 ?: strcmp(a->name, b->name);
}

static void add_real_if(struct table *table, bool is_known, double value)
{
    if (is_known)
        table_add_real(table, value);
    else
        table_add_null(table);
}

static void add_row(struct table *table, const struct profile *profile, const struct member *member)
{
    const struct profile_group *group = member->group;
    cells_add_name(table, member->name);
    cells_add_name(table, member->is_outlier ? "outlier" : "");
    cells_add_cores(table, profile, (double)group->kept.weight, group->seconds);
    add_real_if(table, group->seconds > 0 && isfinite(member->load_factor), member->load_factor);
    table_add_integer(table, (int64_t)group->kept.count);
    table_add_integer(table, (int64_t)group->kept.weight);
    add_real_if(table, *member->function, 100 * member->share);
    add_real_if(table, *member->function, 100 * member->usual_share);
    cells_add_name(table, member->function);
}

void report_outliers(const struct profile *profile, const char *column_name, size_t limit,
                     struct table *table)
{
    size_t count = profile->why_empty ? 0 : profile->groups.count, sampled = 0;
    AUTO_FREE struct member *members = NEW_ARRAY(struct member, count);
    AUTO_FREE double *values = NEW_ARRAY(double, count);
    for (uint32_t i = 0; i < count; i++)
        members[i] = (struct member){names_text(&profile->group_names, i),
                                     &profile->groups.items[i], .function = ""};
    compare_loads(members, count, values);
    compare_functions(profile, members, values);
    for (size_t i = 0; i < count; i++)
        if (members[i].group->whole.count > 0)
            members[sampled++] = members[i];
    qsort(members, sampled, sizeof *members, compare_members);

    table_add_column(table, column_name, column_name, COLUMN_PLAIN);
    table_add_column(table, "verdict", "", COLUMN_PLAIN);
    table_add_column(table, "cores", profile_is_clock(profile) ? "cores" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "cores_ratio", "x usual", COLUMN_DECIMAL);
    table_add_column(table, "count", NULL, COLUMN_PLAIN);
    table_add_column(table, "weight", NULL, COLUMN_PLAIN);
    table_add_column(table, "function_percent", "share", COLUMN_PERCENT);
    table_add_column(table, "usual_percent", "usual", COLUMN_PERCENT);
    table_add_column(table, "function", "oddest function", COLUMN_PLAIN);
    sampled = table_apply_limit(table, sampled, limit);
    for (size_t i = 0; i < sampled; i++)
        add_row(table, profile, &members[i]);
}
