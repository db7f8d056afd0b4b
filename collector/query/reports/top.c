/* The report `top`: it loads what its keys need, and makes a table of their breakdown. */
#include "collector/profile/grouping.h"
#include "collector/query/reports/breakdown.h"
#include "collector/query/reports/costs.h"

#define FUNCTION_KEY "function"
#define LANGUAGE_COLUMN "language"

/* A host or a label's value is averaged over the time in which it was sampled. The profile knows
 * that time if it is grouped by nothing else. Otherwise it is loaded here. */
struct own_times {
    struct profile profile; /* It is grouped by the host and the labels among the keys. */
    bool is_loaded;
};

static void own_times_deinit(struct own_times *times)
{
    profile_deinit(&times->profile);
}

static bool has_own_time(const struct report_key *key)
{
    return key->kind == KEY_LABEL || (key->group_by && field_by_name(key->group_by) == FIELD_HOST);
}

static bool load_own_times(struct report_context *context, const struct report_keys *keys,
                           const char *loaded_group_by, struct own_times *times, struct error *err)
{
    SCOPED_BUFFER list = {0};
    ARRAY_EACH (key, keys->list)
        if (has_own_time(key))
            buffer_printf(&list, "%s%s", list.size ? GROUP_SEPARATOR : "", key->group_by);
    if (list.size == 0 || strcmp(buffer_string(&list), loaded_group_by) == 0 ||
        context->profile.why_empty)
        return true;
    struct filter any_stack = context->request->filter; /* The copy shares the request's memory. */
    any_stack.focus.count = any_stack.ignore.count = 0;
    any_stack.event = context->profile.event;
    struct profile_request request = {&any_stack, PROFILE_SUMS, .group_by = buffer_string(&list)};
    times->is_loaded = true;
    return source_profile(context->source, &request, &times->profile, err);
}

static double seconds_of(const struct breakdown *breakdown, const struct own_times *times,
                         const struct breakdown_row *row)
{
    double seconds = breakdown->profile->groups.items[row->sums.group].seconds;
    if (!times->is_loaded)
        return seconds;
    SCOPED_BUFFER name = {0};
    const char *separator = "";
    for (size_t i = 0; i < breakdown->keys->list.count; i++) {
        if (!has_own_time(&breakdown->keys->list.items[i]))
            continue;
        buffer_append_string(&name, separator);
        group_name_append_value(&name, names_text(&breakdown->parts, row->part), i);
        separator = GROUP_SEPARATOR;
    }
    uint64_t number =
        map_get(&times->profile.group_names.numbers, map_key_of_string(buffer_string(&name)));
    return number ? times->profile.groups.items[number - 1].seconds : seconds;
}

static bool marks_callers(const struct breakdown *breakdown)
{
    return breakdown->callers == CALLERS_MARKED && report_keys_have(breakdown->keys, KEY_FUNCTION);
}

/* Adds the columns that say where a function is, apart from a module that is among the keys. */
static void add_place_columns(const struct breakdown *breakdown, struct table *table)
{
    const struct profile *profile = breakdown->profile;
    if (!report_keys_have(breakdown->keys, KEY_MODULE)) {
        columns_add_place(table, profile);
    } else if (profile->languages) {
        table_add_column(table, LANGUAGE_COLUMN, NULL, COLUMN_PLAIN);
        table_add_column(table, "file", "file", COLUMN_PATH);
    }
    /* As a key, the language is that of the stack, which may not be that of the function. */
    ARRAY_EACH (key, breakdown->keys->list)
        if (profile->languages && strcmp(key->name, LANGUAGE_COLUMN) == 0)
            string_replace(&table->columns.items[table->columns.count - 2].name,
                           "function_language");
}

static void add_place_cells(const struct breakdown *breakdown, const struct ranked_row *row,
                            enum render_format format, struct table *table)
{
    if (!report_keys_have(breakdown->keys, KEY_MODULE)) {
        cells_add_place(table, breakdown->profile, row, format);
    } else if (breakdown->profile->languages) {
        table_add_text_or_null(table, language_name(row->language) ?: "");
        table_add_text_or_null(table, row->file ?: "");
    }
}

/* Returns the index of the first key's column. */
static size_t add_columns(const struct breakdown *breakdown, struct table *table)
{
    const struct profile *profile = breakdown->profile;
    const struct report_keys *keys = breakdown->keys;
    bool has_frames = breakdown_has_frames(keys);
    columns_add_cost(table, profile, has_frames ? "self" : "");
    if (has_frames)
        columns_add_cost(table, profile, "total");
    size_t first_key = table->columns.count;
    ARRAY_EACH (key, keys->list) {
        bool is_path = key->group_by && strcmp(key->group_by, GROUP_BY_EXE) == 0;
        table_add_column(table, key->name, key->name, is_path ? COLUMN_PATH : COLUMN_PLAIN);
    }
    if (report_keys_have(keys, KEY_FUNCTION))
        add_place_columns(breakdown, table);
    if (marks_callers(breakdown))
        table_add_column(table, "passes_on", "passes on", COLUMN_PLAIN);
    columns_add_error(table, profile, has_frames ? "self" : "");
    if (has_frames)
        columns_add_error(table, profile, "total");
    for (size_t i = 0; i < keys->list.count; i++)
        if (keys->list.items[i].kind == KEY_LABEL)
            columns_rename_label(table, first_key + i);
    return first_key;
}

static void add_key_cells(const struct breakdown *breakdown, const struct breakdown_row *row,
                          struct table *table)
{
    SCOPED_BUFFER value = {0};
    for (size_t i = 0; i < breakdown->keys->list.count; i++) {
        enum key_kind kind = breakdown->keys->list.items[i].kind;
        if (kind == KEY_FUNCTION || kind == KEY_MODULE) {
            table_add_text(table, kind == KEY_FUNCTION ? row->sums.name : row->sums.place);
            continue;
        }
        value.size = 0;
        group_name_append_value(&value, names_text(&breakdown->parts, row->part), i);
        table_add_text_or_null(table, buffer_string(&value));
    }
}

static void add_rows(const struct breakdown *breakdown, const struct own_times *times,
                     enum render_format format, struct table *table)
{
    const struct profile *profile = breakdown->profile;
    bool has_frames = breakdown_has_frames(breakdown->keys);
    ARRAY_EACH (row, breakdown->rows) {
        const struct ranked_row *sums = &row->sums;
        const struct profile_group *group = &profile->groups.items[sums->group];
        double seconds = seconds_of(breakdown, times, row);
        cells_add_cost_over(table, profile, sums->self, seconds);
        if (has_frames)
            cells_add_cost_over(table, profile, sums->total, seconds);
        add_key_cells(breakdown, row, table);
        if (report_keys_have(breakdown->keys, KEY_FUNCTION))
            add_place_cells(breakdown, sums, format, table);
        if (marks_callers(breakdown))
            table_add_integer(table, row->passes_on);
        if (profile->is_thinned)
            cells_add_uncertainty(table, uncertainty_of(profile, group, sums->self_variance),
                                  profile->total.weight);
        if (profile->is_thinned && has_frames)
            cells_add_uncertainty(table, uncertainty_of(profile, group, sums->total_variance),
                                  profile->total.weight);
    }
    table->omitted_rows = breakdown->omitted_rows;
}

void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      enum render_format format, struct table *table)
{
    SCOPED(report_keys) keys = {0};
    ARRAY_PUSH(keys.list, (struct report_key){KEY_FUNCTION, string_copy(FUNCTION_KEY)});
    SCOPED(breakdown)
    breakdown = {profile, &keys, .order = order, .limit = limit, .callers = CALLERS_MARKED};
    breakdown_run(&breakdown, NULL);
    add_columns(&breakdown, table);
    add_rows(&breakdown, &(struct own_times){0}, format, table);
}

static void summarize(struct report_context *context, const struct breakdown *breakdown,
                      size_t first_key)
{
    json_t *columns = json_array(), *summary = context->output->summary;
    for (size_t i = 0; i < breakdown->keys->list.count; i++)
        json_array_append_new(columns,
                              json_string(context->table.columns.items[first_key + i].name));
    json_object_set_new(summary, "keys", columns);
    size_t folded = breakdown->folded_rows;
    if (folded == 0)
        return;
    json_object_set_new(summary, "folded_rows", json_integer((json_int_t)folded));
    report_note(context, "%zu %s folded away; --callers all shows %s", folded,
                folded == 1 ? "caller that only passes its cost on is"
                            : "callers that only pass their cost on are",
                folded == 1 ? "it" : "them");
}

bool handle_top(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    SCOPED(report_keys) keys = {0};
    if (!report_keys_parse(&keys, context, request->group_by ?: FUNCTION_KEY, err))
        return false;
    SCOPED(breakdown_shape) shape;
    breakdown_shape_init(&shape, &keys, request->filter.frames);
    struct profile_request wanted = {.detail = shape.detail, .group_by = shape.group_by};
    const struct profile *profile = report_load_frames(context, wanted, shape.frames, err);
    SCOPED(own_times) times = {0};
    if (!profile || !load_own_times(context, &keys, shape.group_by, &times, err))
        return false;
    report_keys_note_absent(&keys, context);
    if (breakdown_has_frames(&keys) && !report_keys_have(&keys, KEY_ACTIVITY))
        report_note_runtime_frames(context);

    SCOPED(breakdown)
    breakdown = {profile,        &keys,          request->filter.frames,
                 request->order, request->limit, request->callers};
    /* Off-CPU stacks all end in the scheduler, so they are ranked by total and not by self cost. */
    if (!request->has_order && event_type_of(profile->event).is_wait)
        breakdown.order = REPORT_BY_TOTAL;
    /* Programs read CSV and JSON, and expect every row. */
    if (breakdown.callers == CALLERS_DEFAULT)
        breakdown.callers = request->format == RENDER_TABLE && breakdown.order == REPORT_BY_TOTAL
                                ? CALLERS_FOLDED
                                : CALLERS_ALL;
    breakdown_run(&breakdown, &request->filter);
    size_t first_key = add_columns(&breakdown, &context->table);
    add_rows(&breakdown, &times, request->format, &context->table);
    summarize(context, &breakdown, first_key);
    return true;
}
