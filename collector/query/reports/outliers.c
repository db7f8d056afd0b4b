/* Finds the hosts, or other groups, that differ from their peers.
 *
 * Each group is compared with the median of all groups, because outliers do not shift a median. Two
 * things are compared: the group's load, which is its weight per second, and each leaf function's
 * share of the group's weight. A group is an outlier if one of these differences is large in
 * itself, and also much larger than both the sampling noise and the spread among the groups. */
#include <math.h>

#include "collector/query/reports/context.h"
#include "collector/query/reports/costs.h"

#define MIN_LOAD_FACTOR 1.5
#define MIN_EXCESS_SHARE 0.1
#define MIN_Z_SCORE 3.5
#define MIN_GROUPS 3

/* One group, such as a host, and how it differs from the others. */
struct peer {
    const char *name;
    const struct profile_group *group;
    double load_factor; /* Its weight per second, divided by the median of all groups. */
    /* The function whose share in this group is furthest above its median share in all groups. */
    const char *function;
    enum language language;
    double share, usual_share;
    /* The group's largest difference from the median, scaled so that 1 is the outlier threshold. */
    double deviation;
    bool is_outlier;
};

struct usual {
    double median, spread;
};

/* The samples of one group that end in the functions with one name and language. */
struct leaf {
    uint32_t name;
    enum language language;
    uint32_t group;
    struct cost cost;
    double row_variance;
};

static struct usual find_usual(double *values, size_t count)
{
    double median = statistics_median(values, count);
    return (struct usual){median, statistics_spread(values, count, median)};
}

/* Records how far a group's load, or a function's share in it, is from the median of all groups,
 * and marks the group as an outlier if that is significant. The sampling noise is estimated from
 * the larger of the two values, so that a group with few samples does not look precisely
 * measured. */
static void record_deviation(struct peer *peer, double deviation, struct ratio own,
                             struct usual usual)
{
    double gap = fabs(ratio_value(own) - usual.median);
    double larger = fmax(usual.median, ratio_value(own));
    double noise =
        sqrt(larger * own.sample_weight / own.denominator + ratio_thinning_variance(own, larger));
    peer->deviation = fmax(peer->deviation, deviation);
    peer->is_outlier |= deviation >= 1 && gap >= MIN_Z_SCORE * fmax(noise, usual.spread);
}

static struct ratio load_of(const struct profile *profile, const struct peer *peer)
{
    const struct profile_group *group = peer->group;
    return (struct ratio){group->kept, group->seconds, cost_sample_weight(group->whole),
                          uncertainty_of(profile, group, group->variance.kept)};
}

static void compare_loads(const struct profile *profile, struct peer *peers, size_t count,
                          double *values)
{
    size_t watched = 0;
    for (size_t i = 0; i < count; i++)
        if (peers[i].group->whole.count > 0 && peers[i].group->seconds > 0)
            values[watched++] = ratio_value(load_of(profile, &peers[i]));
    struct usual usual = find_usual(values, watched);
    for (struct peer *peer = peers; peer < peers + count; peer++) {
        struct ratio load = load_of(profile, peer);
        if (peer->group->whole.count == 0 || load.denominator <= 0)
            continue;
        peer->load_factor =
            ratio_value(load) == usual.median ? 1 : ratio_value(load) / usual.median;
        record_deviation(peer, fabs(log(peer->load_factor)) / log(MIN_LOAD_FACTOR), load, usual);
    }
}

static struct ratio share_of(const struct profile *profile, const struct leaf *leaf)
{
    const struct profile_group *group = &profile->groups.items[leaf->group];
    return (struct ratio){leaf->cost, (double)group->whole.weight, cost_sample_weight(group->whole),
                          uncertainty_of(profile, group, leaf->row_variance)};
}

/* Compares one function's share among the groups. `leaves` has an entry for each group in which the
 * function is a leaf, and its share is 0 in the rest of the `sampled` groups. `values` is scratch
 * space. */
static void compare_function(const struct profile *profile, const struct leaf *leaves, size_t count,
                             struct peer *peers, size_t sampled, double *values)
{
    const char *name = names_text(&profile->names, leaves->name);
    struct usual usual = {0};
    /* If most groups do not have the function, its median and its spread are both 0. */
    if (count * 2 >= sampled) {
        for (size_t i = 0; i < sampled; i++)
            values[i] = i < count ? ratio_value(share_of(profile, &leaves[i])) : 0;
        usual = find_usual(values, sampled);
    }
    for (const struct leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        struct peer *peer = &peers[leaf->group];
        struct ratio share = share_of(profile, leaf);
        double excess = ratio_value(share) - usual.median;
        if (excess <= 0)
            continue;
        record_deviation(peer, excess / MIN_EXCESS_SHARE, share, usual);
        double so_far = peer->share - peer->usual_share;
        if (excess > so_far || (excess == so_far && strcmp(name, peer->function) < 0)) {
            peer->function = name;
            peer->language = leaf->language;
            peer->share = ratio_value(share);
            peer->usual_share = usual.median;
        }
    }
}

static int compare_leaf_functions(const struct leaf *a, const struct leaf *b)
{
    return COMPARE(a->name, b->name) ?: COMPARE(a->language, b->language);
}

static int compare_leaves(const void *left, const void *right)
{
    const struct leaf *a = left, *b = right;
    return compare_leaf_functions(a, b) ?: COMPARE(a->group, b->group);
}

static struct leaf make_leaf(const struct profile *profile, uint32_t stack, uint32_t group,
                             struct cost cost, double row_variance)
{
    uint32_t index = profile_frame_function(profile, profile->nodes.items[stack].frame);
    const struct profile_function *function = &profile->functions.items[index];
    return (struct leaf){function->name, function->language, group, cost, row_variance};
}

static void compare_functions(const struct profile *profile, struct peer *peers, double *values)
{
    AUTO_FREE struct leaf *leaves =
        NEW_ARRAY(struct leaf, profile->samples.count + profile->variances.count);
    size_t count = 0, merged = 0, sampled = 0;
    ARRAY_EACH (sample, profile->samples)
        leaves[count++] = make_leaf(profile, sample->stack, sample->group, sample->cost, 0);
    ARRAY_EACH (entry, profile->variances)
        leaves[count++] =
            make_leaf(profile, entry->stack, entry->group, (struct cost){0}, entry->variance);
    qsort(leaves, count, sizeof *leaves, compare_leaves);
    for (size_t i = 0; i < count; i++) {
        if (merged > 0 && compare_leaves(&leaves[merged - 1], &leaves[i]) == 0) {
            cost_add(&leaves[merged - 1].cost, leaves[i].cost);
            leaves[merged - 1].row_variance += leaves[i].row_variance;
        } else {
            leaves[merged++] = leaves[i];
        }
    }
    ARRAY_EACH (group, profile->groups)
        sampled += group->whole.count > 0;
    for (size_t begin = 0, end = 0; begin < merged; begin = end) {
        while (end < merged && compare_leaf_functions(&leaves[end], &leaves[begin]) == 0)
            end++;
        compare_function(profile, leaves + begin, end - begin, peers, sampled, values);
    }
}

static int compare_peers(const void *left, const void *right)
{
    const struct peer *a = left, *b = right;
    int order = COMPARE(b->is_outlier, a->is_outlier) ?: COMPARE(b->deviation, a->deviation);
    return order ?: strcmp(a->name, b->name);
}

static void add_row(struct table *table, const struct profile *profile, const struct peer *peer)
{
    const struct profile_group *group = peer->group;
    table_add_text_or_null(table, peer->name);
    table_add_text_or_null(table, peer->is_outlier ? "outlier" : "");
    cells_add_cores(table, profile, (double)group->kept.weight, group->seconds);
    table_add_real_or_null(table, group->seconds > 0 && isfinite(peer->load_factor),
                           peer->load_factor);
    cells_add_sums(table, group->kept);
    table_add_real_or_null(table, *peer->function, 100 * peer->share);
    table_add_real_or_null(table, *peer->function, 100 * peer->usual_share);
    table_add_text_or_null(table, peer->function);
    if (profile->languages)
        table_add_text_or_null(table, language_name(peer->language) ?: "");
}

bool handle_outliers(struct report_context *context, struct error *err)
{
    const char *key = context->request->group_by ?: field_names[FIELD_HOST];
    struct profile_request shape = {.detail = PROFILE_LEAVES, .group_by = key};
    const struct profile *profile = report_load(context, shape, err);
    if (!profile)
        return false;
    report_note_absent_key(context, key);

    size_t count = profile->why_empty ? 0 : profile->groups.count, sampled = 0;
    AUTO_FREE struct peer *peers = NEW_ARRAY(struct peer, count);
    AUTO_FREE double *values = NEW_ARRAY(double, count);
    for (uint32_t i = 0; i < count; i++)
        peers[i] = (struct peer){names_text(&profile->group_names, i), &profile->groups.items[i],
                                 .function = ""};
    compare_loads(profile, peers, count, values);
    compare_functions(profile, peers, values);
    for (size_t i = 0; i < count; i++)
        if (peers[i].group->whole.count > 0)
            peers[sampled++] = peers[i];
    qsort(peers, sampled, sizeof *peers, compare_peers);
    if (sampled > 0 && sampled < MIN_GROUPS)
        report_note(context,
                    "it takes %d values of '%s' to tell what is usual; "
                    "'farstack diff' compares two",
                    MIN_GROUPS, key);

    struct table *table = &context->table;
    table_add_column(table, key, key, COLUMN_PLAIN);
    table_add_column(table, "verdict", "", COLUMN_PLAIN);
    table_add_column(table, "cores", event_rate_unit(profile->event), COLUMN_DECIMAL);
    table_add_column(table, "cores_ratio", "x usual", COLUMN_DECIMAL);
    table_add_column(table, "count", NULL, COLUMN_PLAIN);
    table_add_column(table, "weight", NULL, COLUMN_PLAIN);
    table_add_column(table, "function_percent", "share", COLUMN_PERCENT);
    table_add_column(table, "usual_percent", "usual", COLUMN_PERCENT);
    table_add_column(table, "function", "oddest function", COLUMN_PLAIN);
    /* The prefix keeps this apart from the first column of --by language, which is a label. */
    if (profile->languages)
        table_add_column(table, "function_language", "language", COLUMN_PLAIN);
    sampled = table_apply_limit(table, sampled, context->request->limit);
    for (size_t i = 0; i < sampled; i++)
        add_row(table, profile, &peers[i]);
    return true;
}
