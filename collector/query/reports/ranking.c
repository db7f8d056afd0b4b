#include "collector/query/reports/ranking.h"

#include "collector/profile/activity.h"
#include "collector/query/export/folded.h"
#include "collector/query/reports/costs.h"

#define LANGUAGE_KEY "language"
#define ACTIVITY_KEY "activity"

int ranked_compare(const void *left, const void *right, void *context)
{
    const struct ranked_row *a = left, *b = right;
    int by_self = cost_compare(a->self, b->self), by_total = cost_compare(a->total, b->total);
    if (by_total && (!by_self || *(enum report_order *)context == REPORT_BY_TOTAL))
        return by_total;
    if (by_self)
        return by_self;
    int by_name = strcmp(a->name, b->name) ?: strcmp(a->place, b->place);
    return by_name ?: COMPARE(a->line, b->line) ?: COMPARE(a->language, b->language) ?: strcmp(a->file ?: "", b->file ?: "");
}

size_t ranked_sort(struct ranked_row *rows, size_t count, enum report_order order)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (rows[i].total.count > 0)
            rows[kept++] = rows[i];
    qsort_r(rows, kept, sizeof *rows, ranked_compare, &order);
    return kept;
}

void ranked_sum(const struct profile *profile, const uint32_t *frame_rows, struct ranked_row *rows)
{
    const struct profile_node *nodes = profile->nodes.items;
    ARRAY_EACH (sample, profile->samples)
        cost_add(&rows[frame_rows[nodes[sample->stack].frame]].self, sample->cost);
    ARRAY_EACH (entry, profile->variances)
        rows[frame_rows[nodes[entry->stack].frame]].self_variance += entry->variance;

    /* Each node adds the cost of its subtree to its row, unless an ancestor of the node has the
     * same row and has already added it. The nodes are in preorder, so that ancestor can only be
     * the last node that added to the row. counted_until is where that node's subtree ends. */
    SCOPED(subtrees) subtrees;
    subtrees_init(&subtrees, profile);
    for (uint32_t i = 1; i < profile->nodes.count; i++) {
        struct ranked_row *row = &rows[frame_rows[nodes[i].frame]];
        if (i >= row->counted_until) {
            cost_add(&row->total, subtrees_cost(&subtrees, i));
            row->total_variance += subtrees_variance(&subtrees, i);
            row->counted_until = subtrees.nodes[i].end;
        }
    }
}

struct ranked_row ranked_function(const struct profile *profile, uint32_t function)
{
    return (struct ranked_row){profile_function_name(profile, function),
                               profile_function_module(profile, function),
                               .language = profile->functions.items[function].language,
                               .file = profile_function_file(profile, function)};
}

void columns_add_place(struct table *table, const struct profile *profile)
{
    if (!profile->languages) {
        table_add_column(table, "module", "module", COLUMN_PLAIN);
        return;
    }
    table_add_column(table, "module", "module or file", COLUMN_PATH);
    table_add_column(table, "language", NULL, COLUMN_PLAIN);
    table_add_column(table, "file", NULL, COLUMN_PLAIN);
}

void cells_add_place(struct table *table, const struct profile *profile,
                     const struct ranked_row *row, enum render_format format)
{
    const char *file = row->file ?: "";
    table_add_text_or_null(table, format == RENDER_TABLE && *file ? file : row->place);
    if (!profile->languages)
        return;
    table_add_text_or_null(table, language_name(row->language) ?: "");
    table_add_text_or_null(table, file);
}

static void report_frames(const struct profile *profile, bool by_module, enum report_order order,
                          size_t limit, enum render_format format, struct table *table)
{
    size_t count = by_module ? profile->modules.list.count : profile->functions.count;
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, count);
    for (uint32_t i = 0; i < count; i++)
        rows[i] = by_module ? (struct ranked_row){names_text(&profile->modules, i), ""}
                            : ranked_function(profile, i);
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        uint32_t function = profile_frame_function(profile, i);
        frame_rows[i] = by_module ? profile->functions.items[function].module : function;
    }
    ranked_sum(profile, frame_rows, rows);
    count = table_apply_limit(table, ranked_sort(rows, count, order), limit);

    columns_add_cost(table, profile, "self");
    columns_add_cost(table, profile, "total");
    const char *key = by_module ? "module" : "function";
    table_add_column(table, key, key, COLUMN_PLAIN);
    if (!by_module)
        columns_add_place(table, profile);
    columns_add_error(table, profile, "self");
    columns_add_error(table, profile, "total");
    for (size_t i = 0; i < count; i++) {
        cells_add_cost(table, profile, rows[i].self);
        cells_add_cost(table, profile, rows[i].total);
        table_add_text(table, rows[i].name);
        if (!by_module)
            cells_add_place(table, profile, &rows[i], format);
        cells_add_error(table, profile, rows[i].self_variance);
        cells_add_error(table, profile, rows[i].total_variance);
    }
}

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      enum render_format format, struct table *table)
{
    report_frames(profile, false, order, limit, format, table);
}

void report_modules(const struct profile *profile, enum report_order order, size_t limit,
                    struct table *table)
{
    report_frames(profile, true, order, limit, RENDER_JSON, table);
}

static bool rank_groups(struct report_context *context, const char *key, struct error *err)
{
    struct profile_request shape = {.detail = PROFILE_SUMS, .group_by = key};
    const struct profile *profile = report_load(context, shape, err);
    if (!profile)
        return false;
    report_note_absent_key(context, key);
    struct table *table = &context->table;
    size_t count = profile->groups.count;
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, count);
    for (uint32_t i = 0; i < count; i++)
        rows[i] = (struct ranked_row){names_text(&profile->group_names, i), "", .group = i,
                                      .total = profile->groups.items[i].kept};
    count = table_apply_limit(table, ranked_sort(rows, count, REPORT_BY_TOTAL),
                              context->request->limit);

    columns_add_cost(table, profile, "");
    table_add_column(table, key, key, COLUMN_PLAIN);
    columns_add_error(table, profile, "");
    for (size_t i = 0; i < count; i++) {
        const struct profile_group *group = &profile->groups.items[rows[i].group];
        cells_add_cost_over(table, profile, rows[i].total, group->seconds);
        table_add_text_or_null(table, rows[i].name);
        if (profile->is_thinned)
            cells_add_uncertainty(table, uncertainty_of(profile, group, group->variance.kept),
                                  profile->total.weight);
    }
    return true;
}

/* Lists rows that divide the context's profile among them, by their self cost. */
static void report_shares(struct report_context *context, const char *key, struct ranked_row *rows,
                          size_t count)
{
    const struct profile *profile = &context->profile;
    struct table *table = &context->table;
    count =
        table_apply_limit(table, ranked_sort(rows, count, REPORT_BY_SELF), context->request->limit);

    columns_add_cost(table, profile, "");
    table_add_column(table, key, key, COLUMN_PLAIN);
    columns_add_error(table, profile, "");
    for (size_t i = 0; i < count; i++) {
        cells_add_cost(table, profile, rows[i].self);
        table_add_text(table, rows[i].name);
        cells_add_error(table, profile, rows[i].self_variance);
    }
}

/* With only a runtime's frames shown, a stack's leaf is its innermost frame with a language. */
static bool rank_languages(struct report_context *context, struct error *err)
{
    struct profile_request shape = {.detail = PROFILE_LEAVES};
    const struct profile *profile = report_load_frames(context, shape, SHOW_RUNTIME_FRAMES, err);
    if (!profile)
        return false;
    struct ranked_row rows[LANGUAGE_COUNT];
    for (enum language language = 0; language < LANGUAGE_COUNT; language++)
        rows[language] = (struct ranked_row){language_name(language) ?: NATIVE_LANGUAGE, ""};
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++)
        frame_rows[i] = profile->functions.items[profile_frame_function(profile, i)].language;
    ranked_sum(profile, frame_rows, rows);
    report_shares(context, LANGUAGE_KEY, rows, LANGUAGE_COUNT);
    return true;
}

static enum activity activity_of(const struct profile *profile, const enum activity *of_nodes,
                                 uint32_t stack, uint32_t thread)
{
    return of_nodes[stack] ?: activity_of_thread(names_text(&profile->group_names, thread));
}

static bool rank_activities(struct report_context *context, struct error *err)
{
    struct profile_request shape = {.group_by = field_names[FIELD_THREAD]};
    const struct profile *profile = report_load_frames(context, shape, SHOW_ALL_FRAMES, err);
    if (!profile)
        return false;
    struct ranked_row rows[ACTIVITY_COUNT];
    for (enum activity activity = 0; activity < ACTIVITY_COUNT; activity++)
        rows[activity] = (struct ranked_row){activity_names[activity], ""};
    AUTO_FREE enum activity *of_nodes = activity_of_nodes(profile);
    ARRAY_EACH (sample, profile->samples) {
        struct ranked_row *row =
            &rows[activity_of(profile, of_nodes, sample->stack, sample->group)];
        cost_add(&row->self, sample->cost);
        row->total = row->self;
    }
    ARRAY_EACH (entry, profile->variances)
        rows[activity_of(profile, of_nodes, entry->stack, entry->group)].self_variance +=
            entry->variance;
    report_shares(context, ACTIVITY_KEY, rows, ACTIVITY_COUNT);
    return true;
}

/* In release 1 the key could only be a label, so that is what it means if a selected sample has
 * such a label. `hint` then tells the user where else to look. */
static bool rank_unless_label(struct report_context *context, const char *key, report_handler *rank,
                              const char *hint, struct error *err)
{
    struct filter any_stack = context->request->filter;
    any_stack.focus.count = any_stack.ignore.count = 0;
    struct profile_request request = {&any_stack, PROFILE_SUMS, .group_by = key};
    SCOPED(profile) labelled = {0};
    if (!source_profile(context->source, &request, &labelled, err))
        return false;
    uint32_t group = 0;
    while (group < labelled.groups.count && (labelled.groups.items[group].whole.count == 0 ||
                                             !*names_text(&labelled.group_names, group)))
        group++;
    if (group == labelled.groups.count)
        return rank(context, err);
    if (!rank_groups(context, key, err))
        return false;
    report_note(context, "these are the values of the label '%s'; %s", key, hint);
    return true;
}

static bool has_housekeeping(const struct profile *profile)
{
    for (uint32_t i = 0; i < profile->functions.count; i++)
        if (activity_of_function(profile, i) != ACTIVITY_PROGRAM)
            return true;
    return false;
}

/* Tells a person how to see only a runtime's functions, which native ones can crowd out, and how to
 * add up the runtime's own work. */
static void note_runtime_frames(struct report_context *context)
{
    const struct report_request *request = context->request;
    if (!context->profile.languages || context->profile.why_empty ||
        request->format != RENDER_TABLE)
        return;
    if (request->filter.frames == SHOW_ALL_FRAMES)
        report_note(context, "these stacks have a runtime's own functions; --frames runtime shows "
                             "them without the native ones");
    if (has_housekeeping(&context->profile))
        report_note(context,
                    "'top --by activity' shows the time in garbage collection and compilers");
}

bool handle_top(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    const char *key = request->group_by ?: "function";
    bool by_module = strcmp(key, "module") == 0;
    if (strcmp(key, LANGUAGE_KEY) == 0)
        return rank_unless_label(
            context, key, rank_languages,
            "--by module has a row such as [python] for the frames of each language", err);
    if (strcmp(key, ACTIVITY_KEY) == 0)
        return rank_unless_label(
            context, key, rank_activities,
            "the example query activities.sql finds garbage collection and compilers", err);
    if (!by_module && strcmp(key, "function") != 0)
        return rank_groups(context, key, err);
    const struct profile *profile = report_load(context, (struct profile_request){0}, err);
    if (!profile)
        return false;
    note_runtime_frames(context);
    /* Off-CPU stacks all end in the scheduler, so they are ranked by total and not by self cost. */
    bool by_total = !request->has_order && event_type_of(profile->event).is_wait;
    report_frames(profile, by_module, by_total ? REPORT_BY_TOTAL : request->order, request->limit,
                  request->format, &context->table);
    return true;
}

static int compare_costs(const void *left, const void *right)
{
    const struct profile_sample *a = left, *b = right;
    return cost_compare(a->cost, b->cost);
}

/* Stacks of equal cost are ordered by their names from the leaf outwards, so that the order does
 * not depend on ids in the database. */
static int compare_samples(const void *left, const void *right, void *context)
{
    const struct profile *profile = context;
    const struct profile_sample *a = left, *b = right;
    int order = compare_costs(a, b);
    const struct profile_node *nodes = profile->nodes.items;
    uint32_t i = a->stack, j = b->stack;
    for (; !order && i && j; i = nodes[i].parent, j = nodes[j].parent)
        if (nodes[i].frame != nodes[j].frame)
            order = strcmp(profile_frame_name(profile, nodes[i].frame),
                           profile_frame_name(profile, nodes[j].frame));
    return order ?: COMPARE(i != 0, j != 0);
}

/* Moves the `shown` costliest samples to the front, in order. Comparing stacks by name is slow, and
 * most ties are among cheap samples, so names are compared only for samples that may be shown. */
static void sort_top_samples(struct profile *profile, size_t shown)
{
    if (shown == 0)
        return;
    ARRAY_SORT(profile->samples, compare_costs);
    struct profile_sample *samples = profile->samples.items;
    size_t contenders = shown;
    while (contenders < profile->samples.count &&
           compare_costs(&samples[contenders], &samples[shown - 1]) == 0)
        contenders++;
    qsort_r(samples, contenders, sizeof *samples, compare_samples, profile);
}

/* Merges the samples whose stacks match frame by frame. Frames match if their `keys` are equal.
 * Their variances move to the stack of the merged sample. */
static void merge_samples(struct profile *profile, const uint32_t *keys)
{
    AUTO_FREE uint32_t *first_equal = profile_match_nodes(profile, keys);
    /* For each stack, the index of its merged sample plus one. */
    AUTO_FREE uint32_t *positions = NEW_ARRAY(uint32_t, profile->nodes.count);
    uint32_t kept = 0;
    ARRAY_EACH (sample, profile->samples) {
        uint32_t *position = &positions[first_equal[sample->stack]];
        if (*position) {
            cost_add(&profile->samples.items[*position - 1].cost, sample->cost);
        } else {
            profile->samples.items[kept] = *sample;
            *position = ++kept;
        }
    }
    profile->samples.count = kept;
    ARRAY_EACH (entry, profile->variances)
        entry->stack = profile->samples.items[positions[first_equal[entry->stack]] - 1].stack;
}

bool handle_stacks(struct report_context *context, struct error *err)
{
    struct profile *profile = report_load(context, (struct profile_request){0}, err);
    if (!profile)
        return false;
    note_runtime_frames(context);
    struct table *table = &context->table;
    AUTO_FREE uint32_t *keys = NEW_ARRAY(uint32_t, profile->frames.count);
    SCOPED(names) names = {0};
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        AUTO_FREE char *name = folded_copy_name(profile_frame_name(profile, i));
        keys[i] = names_intern(&names, name);
    }
    merge_samples(profile, keys);
    size_t count = table_apply_limit(table, profile->samples.count, context->request->limit);
    sort_top_samples(profile, count);

    columns_add_cost(table, profile, "");
    table_add_column(table, "folded", "stack, outermost first", COLUMN_STACK);
    columns_add_error(table, profile, "");
    AUTO_FREE double *variances = uncertainty_by_node(profile);
    SCOPED_BUFFER folded = {0};
    SCOPED(profile_stack) frames = {0};
    for (size_t i = 0; i < count; i++) {
        const struct profile_sample *sample = &profile->samples.items[i];
        profile_read_stack(profile, sample->stack, &frames);
        folded.size = 0;
        for (size_t level = frames.frames.count; level-- > 0;) {
            buffer_append_string(&folded, names_text(&names, keys[frames.frames.items[level]]));
            buffer_append_string(&folded, level ? ";" : "");
        }
        cells_add_cost(table, profile, sample->cost);
        table_add_text(table, buffer_string(&folded));
        cells_add_error(table, profile, variances ? variances[sample->stack] : 0);
    }
    return true;
}
