/* The samples are sorted by their part, and the parts are then added up one after another, in one
 * array that has an entry for each function or module. Only the rows that can still be within the
 * limit are kept, so a thousand hosts need no more memory for rows than one.
 *
 * A stack's language and activity follow from all its frames, whatever --frames says. With those
 * keys the profile is therefore loaded whole, and its frames are hidden here. */
#include "collector/query/reports/breakdown.h"

#include "collector/profile/activity.h"
#include "collector/profile/grouping.h"
#include "collector/query/reports/pass_through.h"

#define NO_CALLEE UINT32_MAX

/* Where a frame comes from. A stack's language is that of the highest origin among its frames. */
enum origin {
    ORIGIN_NATIVE,
    ORIGIN_PERF_MAP,
    ORIGIN_RUNTIME,
};

/* What is known about the stack that ends at a node. */
struct stack_traits {
    uint8_t origin, language;
};

/* The cost or the variance of one stack in one group. */
struct share {
    uint32_t stack;
    struct cost cost;
    double variance;
};

/* The current part's sums for one function or module, apart from its ranked_row. */
struct tally {
    size_t last_visit; /* The last walk of a stack that met it, or 0 if none has in this part. */
    uint32_t callee;   /* The leader in the vote for its main callee. */
    uint64_t lead, callee_weight;
};

struct summing {
    struct breakdown *breakdown;
    const struct profile *profile;
    bool is_by_function;
    bool hides_frames;
    struct stack_traits *traits; /* For each node, if a key is the language or the activity. */
    enum activity *activities;   /* For each node, if a key is the activity. */
    /* Maps a group, a language and an activity to the index of their part plus one. */
    uint32_t *part_numbers;
    ARRAY(uint32_t) part_groups;

    /* These have an entry for each function or module, and a last one for stacks of which no frame
     * is shown. frame_rows maps each of the profile's frames to its entry. */
    struct ranked_row *rows;
    struct tally *tallies;
    size_t row_count;
    uint32_t *frame_rows;
    ARRAY(uint32_t) visited; /* The entries that the current part has. */
    ARRAY(uint32_t) path;    /* The entries of one stack, leaf first. */
    size_t visits;
};

static void summing_deinit(struct summing *summing)
{
    free(summing->traits);
    free(summing->activities);
    free(summing->part_numbers);
    ARRAY_FREE(summing->part_groups);
    free(summing->rows);
    free(summing->tallies);
    free(summing->frame_rows);
    ARRAY_FREE(summing->visited);
    ARRAY_FREE(summing->path);
}

static bool needs_traits(const struct report_keys *keys)
{
    return report_keys_have(keys, KEY_LANGUAGE) || report_keys_have(keys, KEY_ACTIVITY);
}

/* The profile is grouped by the fields and labels among the keys, in their order. The activity also
 * depends on the thread's name, which then comes last. */
void breakdown_shape_init(struct breakdown_shape *shape, const struct report_keys *keys,
                          enum shown_frames frames)
{
    bool has_activity = report_keys_have(keys, KEY_ACTIVITY);
    if (has_activity || breakdown_has_frames(keys))
        *shape = (struct breakdown_shape){PROFILE_FUNCTIONS,
                                          needs_traits(keys) ? SHOW_ALL_FRAMES : frames};
    else if (report_keys_have(keys, KEY_LANGUAGE))
        *shape = (struct breakdown_shape){PROFILE_LEAVES, SHOW_RUNTIME_FRAMES};
    else
        *shape = (struct breakdown_shape){PROFILE_SUMS, frames};
    SCOPED_BUFFER list = {0};
    ARRAY_EACH (key, keys->list)
        if (key->group_by)
            buffer_printf(&list, "%s%s", list.size ? GROUP_SEPARATOR : "", key->group_by);
    if (has_activity)
        buffer_printf(&list, "%s%s", list.size ? GROUP_SEPARATOR : "", field_names[FIELD_THREAD]);
    shape->group_by = list.size ? string_copy(buffer_string(&list)) : NULL;
}

void breakdown_shape_deinit(struct breakdown_shape *shape)
{
    free(shape->group_by);
}

static const struct profile_function *function_at(const struct profile *profile, uint32_t node)
{
    uint32_t frame = profile->nodes.items[node].frame;
    return &profile->functions.items[profile_frame_function(profile, frame)];
}

static enum origin origin_of(const struct profile_function *function)
{
    if (function->language == LANGUAGE_NONE)
        return ORIGIN_NATIVE;
    return function->kind == FRAME_RUNTIME ? ORIGIN_RUNTIME : ORIGIN_PERF_MAP;
}

static struct stack_traits *find_traits(const struct profile *profile)
{
    struct stack_traits *traits = NEW_ARRAY(struct stack_traits, profile->nodes.count);
    for (uint32_t i = 1; i < profile->nodes.count; i++) {
        const struct profile_function *function = function_at(profile, i);
        traits[i] = traits[profile->nodes.items[i].parent];
        if (origin_of(function) >= traits[i].origin)
            traits[i] = (struct stack_traits){origin_of(function), function->language};
    }
    return traits;
}

/* Returns the index of the part that has these values, and adds the part if it is new. */
static uint32_t add_part(struct summing *summing, uint32_t group, enum language language,
                         enum activity activity)
{
    const struct report_keys *keys = summing->breakdown->keys;
    const char *group_name = names_text(&summing->profile->group_names, group);
    SCOPED_BUFFER name = {0};
    size_t next_value = 0;
    if (summing->activities && activity == ACTIVITY_PROGRAM) {
        const char *last = strrchr(group_name, *GROUP_SEPARATOR);
        activity = activity_of_thread(last ? last + 1 : group_name);
    }
    ARRAY_EACH (key, keys->list) {
        buffer_append_string(&name, key == keys->list.items ? "" : GROUP_SEPARATOR);
        if (key->group_by)
            group_name_append_value(&name, group_name, next_value++);
        else if (key->kind == KEY_LANGUAGE)
            buffer_append_string(&name, language_name(language) ?: NATIVE_LANGUAGE);
        else if (key->kind == KEY_ACTIVITY)
            buffer_append_string(&name, activity_names[activity]);
    }
    uint32_t part = names_intern(&summing->breakdown->parts, buffer_string(&name));
    if (part == summing->part_groups.count)
        ARRAY_PUSH(summing->part_groups, group);
    return part;
}

static uint32_t part_of(struct summing *summing, uint32_t group, uint32_t stack)
{
    enum language language = summing->traits ? summing->traits[stack].language : LANGUAGE_NONE;
    enum activity activity = summing->activities ? summing->activities[stack] : ACTIVITY_PROGRAM;
    size_t index = ((size_t)group * LANGUAGE_COUNT + language) * ACTIVITY_COUNT + activity;
    if (summing->part_numbers[index] == 0)
        summing->part_numbers[index] = add_part(summing, group, language, activity) + 1;
    return summing->part_numbers[index] - 1;
}

/* The profile's samples and then its variances are numbered as one list of shares. */
static struct share share_at(const struct profile *profile, size_t index)
{
    if (index < profile->samples.count)
        return (struct share){profile->samples.items[index].stack,
                              profile->samples.items[index].cost};
    const struct profile_variance *entry =
        &profile->variances.items[index - profile->samples.count];
    return (struct share){entry->stack, .variance = entry->variance};
}

/* The numbers of the shares, sorted by their part. */
struct sorted_shares {
    uint32_t *numbers;
    size_t *starts; /* Where each part starts in `numbers`, and then where the last one ends. */
};

static void sorted_shares_init(struct sorted_shares *sorted, struct summing *summing)
{
    const struct profile *profile = summing->profile;
    size_t count = profile->samples.count + profile->variances.count, next = 0;
    AUTO_FREE uint32_t *parts = NEW_ARRAY(uint32_t, count);
    ARRAY_EACH (sample, profile->samples)
        parts[next++] = part_of(summing, sample->group, sample->stack);
    ARRAY_EACH (entry, profile->variances)
        parts[next++] = part_of(summing, entry->group, entry->stack);
    size_t part_count = summing->part_groups.count;
    *sorted = (struct sorted_shares){NEW_ARRAY(uint32_t, count), NEW_ARRAY(size_t, part_count + 1)};
    for (size_t i = 0; i < count; i++)
        sorted->starts[parts[i]]++;
    for (size_t part = 0; part < part_count; part++)
        sorted->starts[part + 1] += sorted->starts[part];
    for (size_t i = count; i-- > 0;)
        sorted->numbers[--sorted->starts[parts[i]]] = (uint32_t)i;
}

static void sorted_shares_deinit(struct sorted_shares *sorted)
{
    free(sorted->numbers);
    free(sorted->starts);
}

static int compare_rows(const void *left, const void *right, void *context)
{
    const struct breakdown_row *a = left, *b = right;
    struct breakdown *breakdown = context;
    return ranked_compare(&a->sums, &b->sums, &breakdown->order)
               ?: strcmp(names_text(&breakdown->parts, a->part),
                         names_text(&breakdown->parts, b->part));
}

static void sort_and_cut(struct breakdown *breakdown)
{
    size_t count = breakdown->rows.count;
    if (count == 0)
        return;
    qsort_r(breakdown->rows.items, count, sizeof *breakdown->rows.items, compare_rows, breakdown);
    breakdown->rows.count = breakdown->limit ? MIN(count, breakdown->limit) : count;
    breakdown->omitted_rows += count - breakdown->rows.count;
}

static void add_row(struct summing *summing, uint32_t part, struct ranked_row sums, bool passes_on)
{
    struct breakdown *breakdown = summing->breakdown;
    assert(summing->part_groups.items && part < summing->part_groups.count);
    if (sums.total.count == 0)
        return;
    if (passes_on && breakdown->callers == CALLERS_FOLDED) {
        breakdown->folded_rows++;
        return;
    }
    sums.group = summing->part_groups.items[part];
    ARRAY_PUSH(breakdown->rows, (struct breakdown_row){sums, part, passes_on});
    if (breakdown->limit && breakdown->rows.count / 2 >= breakdown->limit)
        sort_and_cut(breakdown);
}

static void add_whole_part(struct summing *summing, uint32_t part, struct cost cost,
                           double variance)
{
    add_row(summing, part,
            (struct ranked_row){"", "", .self = cost, .total = cost, .self_variance = variance},
            false);
}

static void prepare_frame_rows(struct summing *summing)
{
    const struct profile *profile = summing->profile;
    bool is_by_function = summing->is_by_function;
    size_t count = is_by_function ? profile->functions.count : profile->modules.list.count;
    summing->row_count = count + 1;
    summing->rows = NEW_ARRAY(struct ranked_row, count + 1);
    summing->tallies = NEW_ARRAY(struct tally, count + 1);
    for (uint32_t i = 0; i < count; i++)
        summing->rows[i] = is_by_function
                               ? ranked_function(profile, i)
                               : (struct ranked_row){"", names_text(&profile->modules, i)};
    const char *no_module = code_kind_module(CODE_UNKNOWN);
    summing->rows[count] = (struct ranked_row){is_by_function ? NO_NATIVE_FRAMES : "", no_module};
    summing->frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        uint32_t function = profile_frame_function(profile, i);
        summing->frame_rows[i] =
            is_by_function ? function : profile->functions.items[function].module;
    }
}

/* Fills `path` with the entries of a stack's shown frames, and begins a new visit. */
static void read_path(struct summing *summing, uint32_t stack)
{
    const struct profile *profile = summing->profile;
    enum origin shown = ORIGIN_NATIVE;
    if (summing->hides_frames && summing->breakdown->frames == SHOW_RUNTIME_FRAMES)
        shown = summing->traits[stack].origin;
    summing->path.count = 0;
    for (uint32_t node = stack; node; node = profile->nodes.items[node].parent)
        if (!summing->hides_frames || origin_of(function_at(profile, node)) == shown)
            ARRAY_PUSH(summing->path, summing->frame_rows[profile->nodes.items[node].frame]);
    if (summing->path.count == 0)
        ARRAY_PUSH(summing->path, (uint32_t)summing->row_count - 1);
    summing->visits++;
}

/* Returns whether this is the innermost call of the entry in the current stack. */
static bool visit(struct summing *summing, uint32_t entry)
{
    struct tally *tally = &summing->tallies[entry];
    if (tally->last_visit == summing->visits)
        return false;
    if (tally->last_visit == 0) {
        *tally = (struct tally){.callee = NO_CALLEE};
        ARRAY_PUSH(summing->visited, entry);
    }
    tally->last_visit = summing->visits;
    return true;
}

/* Functions of one name share the profile's copy of it. */
static bool is_main_callee(const struct summing *summing, const struct tally *tally,
                           uint32_t callee)
{
    return tally->callee != NO_CALLEE &&
           summing->rows[tally->callee].name == summing->rows[callee].name;
}

/* This is Boyer and Moore's majority vote. If a callee has over half of the weight, it wins. */
static void vote(struct summing *summing, struct tally *tally, uint32_t callee, uint64_t weight)
{
    if (is_main_callee(summing, tally, callee)) {
        tally->lead += weight;
    } else if (weight > tally->lead) {
        tally->callee = callee;
        tally->lead = weight - tally->lead;
    } else {
        tally->lead -= weight;
    }
}

static void add_share(struct summing *summing, struct share share)
{
    read_path(summing, share.stack);
    const uint32_t *path = summing->path.items;
    cost_add(&summing->rows[path[0]].self, share.cost);
    summing->rows[path[0]].self_variance += share.variance;
    for (size_t i = 0; i < summing->path.count; i++) {
        if (!visit(summing, path[i]))
            continue;
        cost_add(&summing->rows[path[i]].total, share.cost);
        summing->rows[path[i]].total_variance += share.variance;
        if (i > 0)
            vote(summing, &summing->tallies[path[i]], path[i - 1], share.cost.weight);
    }
}

/* Counts what the winner of the vote really gets. Of its namesakes, the one with the highest total
 * comes to stand for all, so that the order of the samples does not matter. */
static void count_vote(struct summing *summing, struct tally *tally, uint32_t callee,
                       uint64_t weight)
{
    if (weight == 0 || !is_main_callee(summing, tally, callee))
        return;
    tally->callee_weight += weight;
    enum report_order order = REPORT_BY_TOTAL;
    if (callee != tally->callee &&
        ranked_compare(&summing->rows[callee], &summing->rows[tally->callee], &order) < 0)
        tally->callee = callee;
}

static void count_votes(struct summing *summing, struct share share)
{
    read_path(summing, share.stack);
    const uint32_t *path = summing->path.items;
    for (size_t i = 0; i < summing->path.count; i++)
        if (visit(summing, path[i]) && i > 0)
            count_vote(summing, &summing->tallies[path[i]], path[i - 1], share.cost.weight);
}

static bool is_focused(const struct filter *filter, const char *name)
{
    ARRAY_EACH (pattern, filter->focus)
        if (pattern_matches(*pattern, name))
            return true;
    return false;
}

static bool entry_passes_on(const struct summing *summing, uint32_t entry,
                            const struct filter *kept)
{
    const struct tally *tally = &summing->tallies[entry];
    if (tally->callee == NO_CALLEE)
        return false;
    const struct profile_function *functions = summing->profile->functions.items;
    struct main_callee callee = {&summing->rows[tally->callee], tally->callee_weight,
                                 functions[tally->callee].is_unnamed};
    return passes_cost_on(&summing->rows[entry], functions[entry].is_unnamed, callee) &&
           !(kept && is_focused(kept, summing->rows[entry].name));
}

static bool finds_callers(const struct summing *summing)
{
    return summing->is_by_function && summing->breakdown->callers != CALLERS_ALL;
}

static void add_frame_rows(struct summing *summing, uint32_t part, const uint32_t *shares,
                           size_t count, const struct filter *kept)
{
    for (size_t i = 0; i < count; i++)
        add_share(summing, share_at(summing->profile, shares[i]));
    for (size_t i = 0; finds_callers(summing) && i < count; i++)
        count_votes(summing, share_at(summing->profile, shares[i]));
    ARRAY_EACH (entry, summing->visited)
        add_row(summing, part, summing->rows[*entry],
                finds_callers(summing) && entry_passes_on(summing, *entry, kept));
    ARRAY_EACH (entry, summing->visited) {
        struct ranked_row *row = &summing->rows[*entry];
        row->self = row->total = (struct cost){0};
        row->self_variance = row->total_variance = 0;
        summing->tallies[*entry].last_visit = 0;
    }
    summing->visited.count = 0;
}

/* Holds the vote among the callees, and counts it, for a profile that is all one part. */
static void vote_by_nodes(struct summing *summing)
{
    const struct profile *profile = summing->profile;
    const struct profile_node *nodes = profile->nodes.items;
    AUTO_FREE uint64_t *weights = pass_through_weigh_calls(profile);
    for (size_t i = 0; i < summing->row_count; i++)
        summing->tallies[i].callee = NO_CALLEE;
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t i = 1; i < profile->nodes.count; i++) {
            if (!nodes[i].parent)
                continue;
            uint32_t caller = summing->frame_rows[nodes[nodes[i].parent].frame];
            (pass == 0 ? vote : count_vote)(summing, &summing->tallies[caller],
                                            summing->frame_rows[nodes[i].frame], weights[i]);
        }
    }
}

/* This is quicker than add_frame_rows, because it visits a frame once for all the stacks that share
 * it. */
static void add_only_part(struct summing *summing, const struct filter *kept)
{
    ranked_sum(summing->profile, summing->frame_rows, summing->rows);
    if (finds_callers(summing))
        vote_by_nodes(summing);
    for (uint32_t i = 0; i < summing->row_count; i++)
        add_row(summing, part_of(summing, 0, 0), summing->rows[i],
                finds_callers(summing) && entry_passes_on(summing, i, kept));
}

static void add_stacks(struct summing *summing, const struct filter *kept)
{
    bool has_frames = breakdown_has_frames(summing->breakdown->keys);
    if (has_frames)
        prepare_frame_rows(summing);
    if (has_frames && summing->breakdown->keys->list.count == 1) {
        add_only_part(summing, kept);
        return;
    }
    SCOPED(sorted_shares) sorted;
    sorted_shares_init(&sorted, summing);
    for (uint32_t part = 0; part < summing->part_groups.count; part++) {
        const uint32_t *shares = sorted.numbers + sorted.starts[part];
        size_t count = sorted.starts[part + 1] - sorted.starts[part];
        if (has_frames) {
            add_frame_rows(summing, part, shares, count, kept);
            continue;
        }
        struct share sum = {0};
        for (size_t i = 0; i < count; i++) {
            struct share share = share_at(summing->profile, shares[i]);
            cost_add(&sum.cost, share.cost);
            sum.variance += share.variance;
        }
        add_whole_part(summing, part, sum.cost, sum.variance);
    }
}

void breakdown_run(struct breakdown *breakdown, const struct filter *kept)
{
    const struct profile *profile = breakdown->profile;
    const struct report_keys *keys = breakdown->keys;
    if (profile->kept.count == 0)
        return;
    SCOPED(summing) summing = {breakdown, profile, report_keys_have(keys, KEY_FUNCTION)};
    summing.part_numbers =
        NEW_ARRAY(uint32_t, profile->groups.count * LANGUAGE_COUNT * ACTIVITY_COUNT);
    if (needs_traits(keys)) {
        summing.traits = find_traits(profile);
        summing.hides_frames = breakdown->frames != SHOW_ALL_FRAMES;
    }
    if (report_keys_have(keys, KEY_ACTIVITY))
        summing.activities = activity_of_nodes(profile);
    if (summing.traits || breakdown_has_frames(keys)) {
        add_stacks(&summing, kept);
    } else {
        for (uint32_t i = 0; i < profile->groups.count; i++)
            add_whole_part(&summing, part_of(&summing, i, 0), profile->groups.items[i].kept,
                           profile->groups.items[i].variance.kept);
    }
    sort_and_cut(breakdown);
}

void breakdown_deinit(struct breakdown *breakdown)
{
    names_deinit(&breakdown->parts);
    ARRAY_FREE(breakdown->rows);
}
