#include "collector/query/reports/ranking.h"

#include "collector/profile/activity.h"
#include "collector/query/export/folded.h"
#include "collector/query/reports/costs.h"

int ranked_compare(const void *left, const void *right, void *context)
{
    const struct ranked_row *a = left, *b = right;
    int by_self = cost_compare(a->self, b->self), by_total = cost_compare(a->total, b->total);
    if (by_total && (!by_self || *(enum report_order *)context == REPORT_BY_TOTAL))
        return by_total;
    if (by_self)
        return by_self;
    int by_name = strcmp(a->name, b->name) ?: strcmp(a->place, b->place);
    if (by_name || a->line != b->line)
        return by_name ?: COMPARE(a->line, b->line);
    if (a->language != b->language)
        return COMPARE(a->language, b->language);
    return strcmp(a->file ?: "", b->file ?: "") ?: strcmp(a->module ?: "", b->module ?: "");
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

static bool has_housekeeping(const struct profile *profile)
{
    for (uint32_t i = 0; i < profile->functions.count; i++)
        if (activity_of_function(profile, i) != ACTIVITY_PROGRAM)
            return true;
    return false;
}

void report_note_runtime_frames(struct report_context *context)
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
    report_note_runtime_frames(context);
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
