/* Finds the hosts, or other groups, that differ from their peers.
 *
 * Each group is compared with the median of all groups, because outliers do not shift a median. Two
 * things are compared: the group's load, which is its weight per second, and each leaf function's
 * share of the group's weight. A group is an outlier if one of these differences is large in
 * itself, and also much larger than both the sampling noise and the spread among the groups.
 *
 * The same code has different names on a host whose binary is stripped, or lacks the DWARF that
 * shows inlined calls. Such a host lacks functions that the others have, and has others in their
 * place. A function's excess therefore counts only as far as other names cannot explain it. */
#include <math.h>

#include "collector/query/reports/costs.h"
#include "collector/query/reports/expected_hosts.h"
#include "collector/query/reports/keys.h"
#include "collector/query/reports/lists.h"

#define MIN_LOAD_FACTOR 1.5
#define MIN_EXCESS_SHARE 0.1
#define MIN_Z_SCORE 3.5
#define MIN_GROUPS 3
/* A group with less than this part of the usual load has stalled, however much the others vary. */
#define STALLED_LOAD_FACTOR 0.1
#define NOTED_GROUPS 3
/* Sums of shares depend this much on the order in which they are added. */
#define NEGLIGIBLE_SHARE 1e-9

/* How a leaf function is named. */
enum naming {
    NAMED,
    INLINED,
    UNNAMED,
    NAMING_COUNT,
};

/* One group, such as a host, and how it differs from the others. */
struct peer {
    const char *name;
    const struct profile_group *group;
    double load_factor; /* Its weight per second, divided by the median of all groups. */
    /* The function whose share in this group is furthest above its median share in all groups. */
    const char *function;
    enum language language;
    double share, usual_share;
    double excess; /* The part of their difference that other names cannot explain. */
    /* The usual share, in the other groups, of the functions that this group lacks. */
    double lacking[NAMING_COUNT];
    bool has_other_names; /* They explain an excess that would otherwise count. */
    /* The group's largest difference from the median, scaled so that 1 is the outlier threshold. */
    double deviation;
    const char *reason; /* Why it is an outlier, or NULL if it is none. */
    double reason_deviation;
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
    enum naming naming;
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
                             struct usual usual, const char *reason)
{
    double gap = fabs(ratio_value(own) - usual.median);
    double larger = fmax(usual.median, ratio_value(own));
    double noise =
        sqrt(larger * own.sample_weight / own.denominator + ratio_thinning_variance(own, larger));
    peer->deviation = fmax(peer->deviation, deviation);
    if (deviation >= fmax(1, peer->reason_deviation) &&
        gap >= MIN_Z_SCORE * fmax(noise, usual.spread)) {
        peer->reason = reason;
        peer->reason_deviation = deviation;
    }
}

static struct ratio load_of(const struct profile *profile, const struct peer *peer)
{
    const struct profile_group *group = peer->group;
    double typical = cost_sample_weight(group->whole) ?: cost_sample_weight(profile->total);
    return (struct ratio){group->kept, group->seconds, typical,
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
        if (load.denominator <= 0)
            continue;
        peer->load_factor =
            ratio_value(load) == usual.median ? 1 : ratio_value(load) / usual.median;
        const char *reason = peer->load_factor > 1 ? "high load" : "low load";
        double spread = peer->load_factor < STALLED_LOAD_FACTOR ? 0 : usual.spread;
        record_deviation(peer, fabs(log(peer->load_factor)) / log(MIN_LOAD_FACTOR), load,
                         (struct usual){usual.median, spread},
                         peer->group->whole.count > 0 ? reason : "no samples");
    }
}

static struct ratio share_of(const struct profile *profile, const struct leaf *leaf)
{
    const struct profile_group *group = &profile->groups.items[leaf->group];
    return (struct ratio){leaf->cost, (double)group->whole.weight, cost_sample_weight(group->whole),
                          uncertainty_of(profile, group, leaf->row_variance)};
}

/* Returns how much of a leaf's share the other groups may have under other names. Unnamed code can
 * be any function that this group lacks. A named function can be what the others cannot name, or
 * what they show as calls that are inlined into it. */
static double share_under_other_names(const struct peer *peer, const struct leaf *leaf)
{
    return peer->lacking[UNNAMED] + peer->lacking[INLINED] +
           (leaf->naming == UNNAMED ? peer->lacking[NAMED] : 0);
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
        /* Most groups must know an unnamed function for its offset to mean the same in them. */
        bool is_shared_offset = leaf->naming == UNNAMED && count * 2 > sampled;
        double explained = is_shared_offset ? 0 : share_under_other_names(peer, leaf);
        double excess = ratio_value(share) - usual.median - explained;
        peer->has_other_names |=
            excess < MIN_EXCESS_SHARE && excess + explained >= MIN_EXCESS_SHARE;
        if (excess <= NEGLIGIBLE_SHARE)
            continue;
        record_deviation(peer, excess / MIN_EXCESS_SHARE, share,
                         (struct usual){usual.median + explained, usual.spread}, "function");
        if (excess > peer->excess || (excess == peer->excess && strcmp(name, peer->function) < 0)) {
            peer->excess = excess;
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
    const struct profile_frame *frame = &profile->frames.items[profile->nodes.items[stack].frame];
    const struct profile_function *function = &profile->functions.items[frame->function];
    enum naming naming = frame->is_inlined ? INLINED : NAMED;
    return (struct leaf){function->name, function->language,
                         group,          cost,
                         row_variance,   function->is_unnamed ? UNNAMED : naming};
}

/* Returns the end of the run of sorted leaves that have the function of `first`. */
static const struct leaf *end_of_function(const struct leaf *first, const struct leaf *end)
{
    const struct leaf *leaf = first;
    while (leaf < end && compare_leaf_functions(leaf, first) == 0)
        leaf++;
    return leaf;
}

/* Sets each peer's `lacking` for the functions with one kind of name. Finding the median that a
 * group lacks would take a pass for each group. The mean is the share of all such functions less
 * that of the ones which it has, and the median is at most twice the mean, and at most the median
 * share of all such functions. `values` is scratch space. */
static void find_lacking(const struct profile *profile, const struct leaf *leaves, size_t count,
                         enum naming naming, struct peer *peers, double *values)
{
    AUTO_FREE double *own = NEW_ARRAY(double, profile->groups.count);
    AUTO_FREE double *present = NEW_ARRAY(double, profile->groups.count);
    double everywhere = 0;
    for (const struct leaf *first = leaves, *end; first < leaves + count; first = end) {
        end = end_of_function(first, leaves + count);
        if (first->naming != naming)
            continue;
        double sum = 0;
        for (const struct leaf *leaf = first; leaf < end; leaf++) {
            double share = ratio_value(share_of(profile, leaf));
            own[leaf->group] += share;
            sum += share;
        }
        everywhere += sum;
        for (const struct leaf *leaf = first; leaf < end; leaf++)
            present[leaf->group] += sum;
    }
    size_t sampled = 0;
    for (size_t i = 0; i < profile->groups.count; i++)
        if (profile->groups.items[i].whole.count > 0)
            values[sampled++] = own[i];
    double median = statistics_median(values, sampled);
    for (size_t i = 0; i < profile->groups.count && sampled > 1; i++) {
        bool shows_inlined_calls = naming == INLINED && present[i] * 2 > everywhere;
        double mean = shows_inlined_calls ? 0 : (everywhere - present[i]) / (double)(sampled - 1);
        peers[i].lacking[naming] = fmin(2 * mean, median);
    }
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
    for (enum naming naming = 0; naming < NAMING_COUNT; naming++)
        find_lacking(profile, leaves, merged, naming, peers, values);
    for (const struct leaf *first = leaves, *end; first < leaves + merged; first = end) {
        end = end_of_function(first, leaves + merged);
        compare_function(profile, first, (size_t)(end - first), peers, sampled, values);
    }
}

static int compare_peers(const void *left, const void *right)
{
    const struct peer *a = left, *b = right;
    int order = COMPARE(!a->reason, !b->reason) ?: COMPARE(b->deviation, a->deviation);
    return order ?: strcmp(a->name, b->name);
}

static void add_row(struct table *table, const struct profile *profile, const struct peer *peer)
{
    const struct profile_group *group = peer->group;
    table_add_text_or_null(table, peer->name);
    table_add_text_or_null(table, peer->reason ? "outlier" : "");
    cells_add_cores(table, profile, (double)group->kept.weight, group->seconds);
    table_add_real_or_null(table, group->seconds > 0 && isfinite(peer->load_factor),
                           peer->load_factor);
    cells_add_sums(table, group->kept);
    table_add_real_or_null(table, *peer->function, 100 * peer->share);
    table_add_real_or_null(table, *peer->function, 100 * peer->usual_share);
    table_add_text_or_null(table, peer->function);
    if (profile->languages)
        table_add_text_or_null(table, language_name(peer->language) ?: "");
    table_add_text_or_null(table, peer->reason ?: "");
}

static void note_other_names(struct report_context *context, const struct peer *peers, size_t count)
{
    SCOPED(names) names = {0};
    for (const struct peer *peer = peers; peer < peers + count; peer++)
        if (peer->has_other_names && !peer->reason)
            names_intern(&names, peer->name);
    if (names.list.count == 0)
        return;
    SCOPED_BUFFER list = {0};
    lists_append_text(&list, &names, NOTED_GROUPS);
    report_note(context,
                "the functions of %.600s cannot all be matched with the others', because some "
                "binaries lack debuginfo; see 'farstack debuginfo missing'",
                buffer_string(&list));
}

bool handle_outliers(struct report_context *context, struct error *err)
{
    const char *key = context->request->group_by ?: field_names[FIELD_HOST];
    SCOPED(report_keys) keys = {0};
    if (!report_keys_parse_one(&keys, context, key, err))
        return false;
    key = keys.list.items->name;
    struct profile_request shape = {.detail = PROFILE_LEAVES};
    shape.group_by = keys.list.items->group_by;
    struct profile *profile = report_load(context, shape, err);
    if (!profile)
        return false;
    bool is_by_host = field_by_name(key) == FIELD_HOST;
    if (is_by_host && !profile->why_empty && !expected_hosts_add(context, profile, err))
        return false;
    report_keys_note_absent(&keys, context);

    size_t count = profile->why_empty ? 0 : profile->groups.count, sampled = 0;
    AUTO_FREE struct peer *peers = NEW_ARRAY(struct peer, count);
    AUTO_FREE double *values = NEW_ARRAY(double, count);
    for (uint32_t i = 0; i < count; i++)
        peers[i] = (struct peer){names_text(&profile->group_names, i), &profile->groups.items[i],
                                 .function = ""};
    compare_loads(profile, peers, count, values);
    compare_functions(profile, peers, values);
    for (size_t i = 0; i < count; i++)
        if (peers[i].group->whole.count > 0 || (is_by_host && peers[i].reason))
            peers[sampled++] = peers[i];
    qsort(peers, sampled, sizeof *peers, compare_peers);
    if (sampled > 0 && sampled < MIN_GROUPS)
        report_note(context,
                    "it takes %d values of '%s' to tell what is usual; "
                    "'farstack diff' compares two",
                    MIN_GROUPS, key);
    note_other_names(context, peers, sampled);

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
    table_add_column(table, "outlier_reason", "why", COLUMN_PLAIN);
    columns_rename_label(table, 0);
    sampled = table_apply_limit(table, sampled, context->request->limit);
    for (size_t i = 0; i < sampled; i++)
        add_row(table, profile, &peers[i]);
    return true;
}
