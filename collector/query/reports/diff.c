/* Shows which functions grew and which shrank between two profiles of the same event. Functions are
 * matched by profile_function_lasting_key.
 *
 * A cost is compared in three ways: for each host, for all hosts together, and as a share. CSV and
 * JSON have all three. A text table shows the share and one of the other two. */
#include <math.h>

#include "collector/query/reports/breakdown.h"
#include "collector/query/reports/costs.h"
#include "collector/query/reports/pass_through.h"
#include "collector/query/reports/ranking.h"
#include "shared/base/text.h"

/* A change counts as real from this many standard errors on. A profile has hundreds of functions,
 * so the usual threshold of two would find false changes between any two profiles. */
#define MIN_Z_SCORE 3.3
#define UNEQUAL_HOSTS_FACTOR 1.05

enum {
    BASE,
    TO,
    PROFILE_COUNT,
};

/* One function's cost in the two profiles. Its arrays are indexed by BASE and TO. */
struct change {
    const char *name;
    const char *module;     /* Of the functions that have this name, that of the heaviest. */
    uint64_t module_weight; /* The total of that function, on the side where it is greater. */
    const char *file;       /* The last part of the path, for a runtime's function. */
    enum language language;
    struct ratio rates[PROFILE_COUNT], host_rates[PROFILE_COUNT], shares[PROFILE_COUNT];
    double row_variances[PROFILE_COUNT];
    double magnitude; /* The absolute change, by which the rows are ranked. */
    bool is_ranked_last;
};

/* Gives each change the module of its heaviest function. */
static void choose_modules(struct change *changes, const struct map *numbers,
                           const struct profile *profile)
{
    AUTO_FREE uint32_t *frame_rows = NEW_ARRAY(uint32_t, profile->frames.count);
    for (uint32_t i = 0; i < profile->frames.count; i++)
        frame_rows[i] = profile_frame_function(profile, i);
    AUTO_FREE struct ranked_row *rows = NEW_ARRAY(struct ranked_row, profile->functions.count);
    ranked_sum(profile, frame_rows, rows);
    for (uint32_t i = 0; i < profile->functions.count; i++) {
        uint64_t weight = rows[i].total.weight;
        if (weight == 0)
            continue;
        struct change *change =
            &changes[map_get(numbers, profile_function_lasting_key(profile, i)) - 1];
        const char *module = profile_function_module(profile, i);
        if ((COMPARE(weight, change->module_weight) ?: strcmp(change->module, module)) > 0) {
            change->module = module;
            change->module_weight = weight;
        }
    }
}

/* Fills in the BASE or TO cost of each function. `numbers` maps a function's key to its index in
 * `changes` plus one. Sets *has_namesakes if one change stands for functions of several modules. */
static void add_profile(struct change *changes, struct map *numbers, const struct profile *profile,
                        size_t side, enum report_order cost, bool *has_namesakes)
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
        const char *module = profile_function_module(profile, function);
        *has_namesakes |= change->module && strcmp(change->module, module) != 0;
        change->module = module;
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

static void set_ratios(struct change *change, const struct profile *profile,
                       struct side_hosts hosts, size_t side)
{
    struct cost cost = change->rates[side].cost;
    double typical = cost_sample_weight(profile->total);
    struct uncertainty thinning = uncertainty_of(profile, NULL, change->row_variances[side]);
    change->rates[side] = (struct ratio){cost, profile->seconds, typical, thinning};
    change->host_rates[side] =
        (struct ratio){cost, profile->seconds * hosts.mean, typical, thinning};
    change->shares[side] = (struct ratio){cost, (double)profile->total.weight, typical, thinning};
}

static double growth(const struct ratio *pair)
{
    return ratio_value(pair[TO]) - ratio_value(pair[BASE]);
}

static bool is_noise(const struct ratio *pair, bool are_shares)
{
    return fabs(statistics_z_score(pair[BASE], pair[TO], are_shares)) < MIN_Z_SCORE;
}

static bool has_unequal_sides(const struct report_context *context)
{
    double base = context->base_hosts.mean, to = context->to_hosts.mean;
    return fmax(base, to) >= UNEQUAL_HOSTS_FACTOR * fmin(base, to);
}

/* A canary has few samples, so a heavy function's noise there can exceed a light one's real change.
 * Between unequal sides, the ranking for each host therefore puts noise last. */
static void set_rank(struct change *change, const struct report_context *context)
{
    const struct report_request *request = context->request;
    if (request->ranks_by_share) {
        change->magnitude = fabs(growth(change->shares));
    } else if (request->ranks_by_fleet) {
        change->magnitude = fabs(growth(change->rates));
    } else {
        change->magnitude = fabs(growth(change->host_rates));
        change->is_ranked_last = has_unequal_sides(context) && is_noise(change->host_rates, false);
    }
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    int order =
        COMPARE(a->is_ranked_last, b->is_ranked_last) ?: COMPARE(b->magnitude, a->magnitude);
    order = order ?: strcmp(a->name, b->name);
    return order ?: COMPARE(a->language, b->language) ?: strcmp(a->file, b->file);
}

/* Which columns a table has, and which of them a text table shows. */
struct layout {
    const char *unit; /* As event_rate_unit gives it. */
    bool has_languages;
    bool shows_each_host; /* A text table shows the cost for each host in place of the fleet's. */
};

static const char *heading_if(bool is_shown, const char *heading)
{
    return is_shown ? heading : NULL;
}

static void add_fleet_columns(struct table *table, struct layout layout)
{
    bool is_shown = !layout.shows_each_host, is_clock = layout.unit;
    AUTO_FREE char *change = string_format("+%s", layout.unit ?: "events/s");
    table_add_column(table, "base_cores", heading_if(is_shown && is_clock, "base"), COLUMN_DECIMAL);
    table_add_column(table, "to_cores", heading_if(is_shown && is_clock, "to"), COLUMN_DECIMAL);
    table_add_column(table, "change_cores", heading_if(is_shown && is_clock, change),
                     COLUMN_DECIMAL);
    table_add_column(table, "change_rate", heading_if(is_shown && !is_clock, change),
                     COLUMN_DECIMAL);
    table_add_column(table, "verdict", heading_if(is_shown, ""), COLUMN_PLAIN);
    table_add_column(table, "base_percent", heading_if(!is_clock, "base"), COLUMN_PERCENT);
    table_add_column(table, "to_percent", heading_if(!is_clock, "to"), COLUMN_PERCENT);
    table_add_column(table, "change_percent", "+share", COLUMN_PERCENT);
    table_add_column(table, "share_verdict", "", COLUMN_PLAIN);
    static const char *const sums[] = {"base_count", "base_weight", "to_count", "to_weight"};
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        table_add_column(table, sums[i], NULL, COLUMN_PLAIN);
    table_add_column(table, "function", "function", COLUMN_PLAIN);
    table_add_column(table, "module", NULL, COLUMN_PLAIN);
    if (!layout.has_languages)
        return;
    table_add_column(table, "language", NULL, COLUMN_PLAIN);
    table_add_column(table, "file", "file", COLUMN_PATH);
}

static void add_host_columns(struct table *table, struct layout layout)
{
    bool is_shown = layout.shows_each_host, is_clock = layout.unit;
    static const char *const hidden[] = {"base_hosts",    "to_hosts",           "base_mean_hosts",
                                         "to_mean_hosts", "base_rate_per_host", "to_rate_per_host"};
    for (size_t i = 0; i < COUNT_OF(hidden); i++)
        table_add_column(table, hidden[i], NULL, COLUMN_PLAIN);
    table_add_column(table, "change_rate_per_host",
                     heading_if(is_shown && !is_clock, "+events/s/host"), COLUMN_DECIMAL);
    AUTO_FREE char *change = string_format("+%s", layout.unit ?: "");
    const char *names[] = {"base_cores_per_host", "to_cores_per_host", "change_cores_per_host"};
    const char *headings[] = {"base/host", "to/host", change};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        table_add_column(table, names[i], heading_if(is_shown && is_clock, headings[i]),
                         COLUMN_DECIMAL);
    table_add_column(table, "ratio", heading_if(is_shown, "ratio"), COLUMN_DECIMAL);
    table_add_column(table, "verdict_per_host", heading_if(is_shown, ""), COLUMN_PLAIN);
}

static void add_verdict(struct table *table, const struct ratio *pair, bool are_shares)
{
    if (is_noise(pair, are_shares))
        table_add_text(table, "noise");
    else
        table_add_text(table, growth(pair) > 0 ? "grew" : "shrank");
}

static void add_cores(struct table *table, const struct profile *profile, const struct ratio *pair)
{
    cells_add_cores(table, profile, ratio_value(pair[BASE]), 1);
    cells_add_cores(table, profile, ratio_value(pair[TO]), 1);
    cells_add_cores(table, profile, growth(pair), 1);
}

static void add_fleet_cells(struct report_context *context, const struct change *change,
                            struct layout layout)
{
    struct table *table = &context->table;
    add_cores(table, &context->profile, change->rates);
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
    if (!layout.has_languages)
        return;
    table_add_text_or_null(table, language_name(change->language) ?: "");
    table_add_text_or_null(table, change->file);
}

static void add_host_cells(struct report_context *context, const struct change *change)
{
    struct table *table = &context->table;
    double before = ratio_value(change->host_rates[BASE]);
    double after = ratio_value(change->host_rates[TO]);
    table_add_integer(table, (int64_t)context->base_hosts.count);
    table_add_integer(table, (int64_t)context->to_hosts.count);
    table_add_real(table, context->base_hosts.mean);
    table_add_real(table, context->to_hosts.mean);
    table_add_real(table, before);
    table_add_real(table, after);
    table_add_real(table, after - before);
    add_cores(table, &context->profile, change->host_rates);
    table_add_real_or_null(table, before > 0, after / before);
    add_verdict(table, change->host_rates, false);
}

/* Says which of the two readings applies, where they differ enough to matter. */
static void note_unequal_sides(struct report_context *context)
{
    if (!has_unequal_sides(context))
        return;
    if (context->request->ranks_by_fleet)
        report_note(context, "the sides differ in their number of hosts, which alone changes the "
                             "cost of all hosts together");
    else if (context->request->format == RENDER_TABLE)
        report_note(context, "the sides differ in their number of hosts, so costs are for each "
                             "host, and not for all together");
    else
        report_note(context,
                    "the sides differ in their number of hosts, so go by the cost for each "
                    "host and its ratio");
}

/* Off-CPU stacks all end in the scheduler, so by default their total is compared. */
static enum report_order compared_cost(const struct report_context *context)
{
    bool is_wait = event_type_of(context->profile.event).is_wait;
    return is_wait && !context->request->has_order ? REPORT_BY_TOTAL : context->request->order;
}

/* Adds the names of the functions that do more than pass their cost on. A namesake of negligible
 * cost does not count, or the loader's _start would bring back the program's. */
static void add_unfolded(struct names *names, const struct profile *profile,
                         const struct filter *filter)
{
    SCOPED(report_keys) keys = {0};
    ARRAY_PUSH(keys.list, (struct report_key){KEY_FUNCTION, string_copy("function")});
    SCOPED(breakdown)
    breakdown = {profile, &keys, .order = REPORT_BY_TOTAL, .callers = CALLERS_MARKED};
    breakdown_run(&breakdown, filter);
    SCOPED(map) heaviest = {0}; /* Maps a name to the total of its first row. */
    ARRAY_EACH (row, breakdown.rows) {
        uint64_t *total = map_slot(&heaviest, map_key_of_string(row->sums.name));
        *total = *total ?: row->sums.total.weight;
        if (!row->passes_on && !pass_through_is_negligible(row->sums.total.weight, *total))
            names_intern(names, row->sums.name);
    }
}

/* Removes the callers that only pass their cost on, on both sides, and returns how many changes are
 * left. Programs read CSV and JSON, and by default get every row. */
static size_t fold_callers(struct report_context *context, struct change *changes, size_t count)
{
    const struct report_request *request = context->request;
    bool folds = request->callers == CALLERS_FOLDED ||
                 (request->callers == CALLERS_DEFAULT && request->format == RENDER_TABLE);
    if (!folds || compared_cost(context) != REPORT_BY_TOTAL)
        return count;
    SCOPED(names) unfolded = {0};
    add_unfolded(&unfolded, &context->base, &request->base);
    add_unfolded(&unfolded, &context->profile, &request->filter);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (names_has(&unfolded, changes[i].name))
            changes[kept++] = changes[i];
    if (kept < count)
        report_note(context, "callers that only pass their cost on are folded away (%zu)%s",
                    count - kept,
                    request->format == RENDER_TABLE ? "; --callers all shows them" : "");
    return kept;
}

/* Returns the functions that have a cost on either side, in order, and sets *count. */
static struct change *rank_changes(const struct report_context *context, size_t *count)
{
    const struct profile *base = &context->base, *to = &context->profile;
    SCOPED(map) numbers = {0};
    struct change *changes = NEW_ARRAY(struct change, base->functions.count + to->functions.count);
    bool has_namesakes = false;
    add_profile(changes, &numbers, base, BASE, compared_cost(context), &has_namesakes);
    add_profile(changes, &numbers, to, TO, compared_cost(context), &has_namesakes);
    if (has_namesakes) {
        choose_modules(changes, &numbers, base);
        choose_modules(changes, &numbers, to);
    }
    *count = 0;
    for (struct change *change = changes; change < changes + numbers.count; change++) {
        set_ratios(change, base, context->base_hosts, BASE);
        set_ratios(change, to, context->to_hosts, TO);
        set_rank(change, context);
        if (change->rates[BASE].cost.count > 0 || change->rates[TO].cost.count > 0)
            changes[(*count)++] = *change;
    }
    qsort(changes, *count, sizeof *changes, compare_changes);
    return changes;
}

bool handle_diff(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    const struct profile *base = &context->base, *to = &context->profile;
    struct table *table = &context->table;
    if (request->callers == CALLERS_MARKED)
        return error_set(err, ERROR_USAGE, "--callers: diff takes all or folded");
    if (!report_load_comparison(context, err))
        return false;
    struct layout layout = {event_rate_unit(to->event), base->languages || to->languages,
                            !request->ranks_by_fleet};
    /* A text table ends with the function. Elsewhere the columns of release 1 keep their places. */
    bool has_hosts_first = request->format == RENDER_TABLE;
    if (has_hosts_first)
        add_host_columns(table, layout);
    add_fleet_columns(table, layout);
    if (!has_hosts_first)
        add_host_columns(table, layout);
    columns_add_error(table, base, "base");
    columns_add_error(table, to, "to");
    if (base->total.count == 0 || to->total.count == 0)
        return true;
    note_unequal_sides(context);

    size_t count;
    AUTO_FREE struct change *changes = rank_changes(context, &count);
    count = table_apply_limit(table, fold_callers(context, changes, count), request->limit);
    for (const struct change *change = changes; change < changes + count; change++) {
        if (has_hosts_first)
            add_host_cells(context, change);
        add_fleet_cells(context, change, layout);
        if (!has_hosts_first)
            add_host_cells(context, change);
        cells_add_error(table, base, change->row_variances[BASE]);
        cells_add_error(table, to, change->row_variances[TO]);
    }
    return true;
}
