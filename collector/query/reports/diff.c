/* Shows which functions grew and which shrank between two profiles of the same event. Functions are
 * matched by profile_function_lasting_key. */
#include <math.h>

#include "collector/query/reports/costs.h"
#include "collector/query/reports/ranking.h"
#include "shared/base/text.h"

/* A change counts as real from this many standard errors on. A profile has hundreds of functions,
 * so the usual threshold of two would find false changes between any two profiles. */
#define MIN_Z_SCORE 3.3

enum {
    BASE,
    TO,
    PROFILE_COUNT,
};

/* One function's cost in the two profiles. Its arrays are indexed by BASE and TO. */
struct change {
    const char *name, *module;
    const char *file; /* The last part of the path, for a runtime's function. */
    enum language language;
    struct ratio rates[PROFILE_COUNT], shares[PROFILE_COUNT];
    double row_variances[PROFILE_COUNT];
    double magnitude; /* The absolute change, by which the rows are ranked. */
};

/* Fills in the BASE or TO cost of each function. `numbers` maps a function's key to its index in
 * `changes` plus one. */
static void add_profile(struct change *changes, struct map *numbers, const struct profile *profile,
                        size_t side, enum report_order cost)
{
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++) {
        uint32_t function = profile_frame_function(profile, i);
        uint64_t *number = map_slot(numbers, profile_function_lasting_key(profile, function));
        if (*number == 0)
            *number = numbers->count;
        frame_rows[i] = (uint32_t)(*number - 1);
        struct change *change = &changes[frame_rows[i]];
        change->name = profile_function_name(profile, function);
        change->module = profile_function_module(profile, function);
        change->file = text_basename(profile_function_file(profile, function));
        change->language = profile->functions.items[function].language;
    }
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, numbers->count);
    ranked_sum(profile, frame_rows, rows);
    for (size_t i = 0; i < numbers->count; i++) {
        changes[i].rates[side].cost = cost == REPORT_BY_SELF ? rows[i].self : rows[i].total;
        changes[i].row_variances[side] =
            cost == REPORT_BY_SELF ? rows[i].self_variance : rows[i].total_variance;
    }
}

static void set_ratios(struct change *change, const struct profile *profile, size_t side)
{
    struct cost cost = change->rates[side].cost;
    double typical = cost_sample_weight(profile->total);
    struct uncertainty thinning = uncertainty_of(profile, NULL, change->row_variances[side]);
    change->rates[side] = (struct ratio){cost, profile->seconds, typical, thinning};
    change->shares[side] = (struct ratio){cost, (double)profile->total.weight, typical, thinning};
}

static double growth(const struct ratio *pair)
{
    return ratio_value(pair[TO]) - ratio_value(pair[BASE]);
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    return COMPARE(b->magnitude, a->magnitude) ?: strcmp(a->name, b->name) ?: COMPARE(a->language, b->language) ?: strcmp(a->file, b->file);
}

static void add_columns(struct table *table, bool is_clock, bool has_languages)
{
    table_add_column(table, "base_cores", is_clock ? "base" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "to_cores", is_clock ? "to" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "change_cores", is_clock ? "+cores" : NULL, COLUMN_DECIMAL);
    table_add_column(table, "change_rate", is_clock ? NULL : "+events/s", COLUMN_DECIMAL);
    table_add_column(table, "verdict", "", COLUMN_PLAIN);
    table_add_column(table, "base_percent", is_clock ? NULL : "base", COLUMN_PERCENT);
    table_add_column(table, "to_percent", is_clock ? NULL : "to", COLUMN_PERCENT);
    table_add_column(table, "change_percent", "+share", COLUMN_PERCENT);
    table_add_column(table, "share_verdict", "", COLUMN_PLAIN);
    static const char *const sums[] = {"base_count", "base_weight", "to_count", "to_weight"};
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        table_add_column(table, sums[i], NULL, COLUMN_PLAIN);
    table_add_column(table, "function", "function", COLUMN_PLAIN);
    table_add_column(table, "module", NULL, COLUMN_PLAIN);
    if (!has_languages)
        return;
    table_add_column(table, "language", NULL, COLUMN_PLAIN);
    table_add_column(table, "file", "file", COLUMN_PATH);
}

static void add_verdict(struct table *table, const struct ratio *pair, bool are_shares)
{
    double score = statistics_z_score(pair[BASE], pair[TO], are_shares);
    if (fabs(score) < MIN_Z_SCORE)
        table_add_text(table, "noise");
    else
        table_add_text(table, score > 0 ? "grew" : "shrank");
}

static void add_row(struct table *table, const struct profile *profile, const struct change *change,
                    bool has_languages)
{
    cells_add_cores(table, profile, ratio_value(change->rates[BASE]), 1);
    cells_add_cores(table, profile, ratio_value(change->rates[TO]), 1);
    cells_add_cores(table, profile, growth(change->rates), 1);
    table_add_real(table, growth(change->rates));
    add_verdict(table, change->rates, false);
    table_add_real(table, 100 * ratio_value(change->shares[BASE]));
    table_add_real(table, 100 * ratio_value(change->shares[TO]));
    table_add_real(table, 100 * growth(change->shares));
    add_verdict(table, change->shares, true);
    cells_add_sums(table, change->rates[BASE].cost);
    cells_add_sums(table, change->rates[TO].cost);
    table_add_text(table, change->name);
    table_add_text(table, change->module);
    if (!has_languages)
        return;
    table_add_text_or_null(table, language_name(change->language) ?: "");
    table_add_text_or_null(table, change->file);
}

bool handle_diff(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    const struct profile *base = &context->base, *to = &context->profile;
    if (!report_load_comparison(context, err))
        return false;
    bool has_languages = base->languages || to->languages;
    add_columns(&context->table, profile_is_clock(to), has_languages);
    columns_add_error(&context->table, base, "base");
    columns_add_error(&context->table, to, "to");
    if (base->total.count == 0 || to->total.count == 0)
        return true;
    SCOPED(map) numbers = {0};
    AUTO_FREE struct change *changes =
        NEW_ARRAY(struct change, base->functions.count + to->functions.count);
    add_profile(changes, &numbers, base, BASE, request->order);
    add_profile(changes, &numbers, to, TO, request->order);
    size_t count = 0;
    for (struct change *change = changes; change < changes + numbers.count; change++) {
        set_ratios(change, base, BASE);
        set_ratios(change, to, TO);
        change->magnitude = fabs(growth(request->ranks_by_share ? change->shares : change->rates));
        if (change->rates[BASE].cost.count > 0 || change->rates[TO].cost.count > 0)
            changes[count++] = *change;
    }
    qsort(changes, count, sizeof *changes, compare_changes);
    count = table_apply_limit(&context->table, count, request->limit);
    for (size_t i = 0; i < count; i++) {
        add_row(&context->table, to, &changes[i], has_languages);
        cells_add_error(&context->table, base, changes[i].row_variances[BASE]);
        cells_add_error(&context->table, to, changes[i].row_variances[TO]);
    }
    return true;
}
