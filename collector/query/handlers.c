#include "collector/query/handlers.h"

#include <inttypes.h>

#include "collector/query/export/flame.h"
#include "collector/query/exports.h"
#include "collector/query/reports/binaries.h"
#include "collector/query/reports/diff.h"
#include "collector/query/reports/function.h"
#include "collector/query/reports/outliers.h"
#include "collector/query/reports/timeline.h"

enum {
    DEFAULT_TIMELINE_STEPS = 40,
    DEFAULT_FLAME_NODES = 20000,
    MIN_OUTLIER_GROUPS = 3,
};

/* The build generates these from schema/. Each lists a name and a text for every example, and ends
 * with NULL. */
extern const char *const schema_examples[], *const clickhouse_examples[];

static void note_if_no_sample_has_key(struct report_context *context, const struct profile *profile,
                                      const char *key)
{
    for (uint32_t i = 0; i < profile->groups.count; i++)
        if (profile->groups.items[i].kept.count > 0 && *names_text(&profile->group_names, i))
            return;
    if (!profile->why_empty)
        report_note(context, "none of these samples has a %s '%s'",
                    field_by_name(key) == FIELD_COUNT ? "label" : "value for", key);
}

static bool rank_groups(struct report_context *context, const char *key, struct error *err)
{
    struct profile_request shape = {.detail = PROFILE_SUMS, .group_by = key};
    SCOPED(profile) profile = {0};
    if (!report_load(context, shape, &profile, err))
        return false;
    note_if_no_sample_has_key(context, &profile, key);
    report_groups(&profile, key, context->request->limit, &context->table);
    return true;
}

bool handle_top(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    const char *key = request->group_by ?: "function";
    bool by_module = strcmp(key, "module") == 0;
    if (!by_module && strcmp(key, "function") != 0)
        return rank_groups(context, key, err);

    SCOPED(profile) profile = {0};
    if (!report_load(context, (struct profile_request){0}, &profile, err))
        return false;
    /* Every wait ends in the scheduler, so ranking waits by their leaves would show nothing. */
    enum report_order order = request->order;
    if (!request->has_order && event_type_of(profile.event).is_wait)
        order = REPORT_BY_TOTAL;
    if (by_module)
        report_modules(&profile, order, request->limit, &context->table);
    else
        report_functions(&profile, order, request->limit, &context->table);
    return true;
}

bool handle_stacks(struct report_context *context, struct error *err)
{
    SCOPED(profile) profile = {0};
    if (!report_load(context, (struct profile_request){0}, &profile, err))
        return false;
    report_stacks(&profile, context->request->limit, &context->table);
    return true;
}

static bool list_neighbours(struct report_context *context, enum neighbours direction,
                            struct error *err)
{
    const char *function = context->function;
    SCOPED(profile) profile = {0};
    if (!report_load(context, (struct profile_request){.function = function}, &profile, err))
        return false;
    report_neighbours(&profile, function, direction, context->request->limit, &context->table);
    return true;
}

bool handle_callers(struct report_context *context, struct error *err)
{
    return list_neighbours(context, NEIGHBOURS_CALLERS, err);
}

bool handle_callees(struct report_context *context, struct error *err)
{
    return list_neighbours(context, NEIGHBOURS_CALLEES, err);
}

static bool has_lines(const struct profile *profile, const char *function)
{
    for (uint32_t i = 0; i < profile->sites.count; i++)
        if (profile->sites.items[i].line &&
            (!function || strcmp(profile_site_name(profile, i), function) == 0))
            return true;
    return false;
}

bool handle_lines(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    struct profile_request shape = {.detail = PROFILE_LINES, .function = context->function};
    SCOPED(profile) profile = {0};
    if (!report_load(context, shape, &profile, err))
        return false;
    if (!profile.why_empty && !has_lines(&profile, context->function))
        report_note(context, "no line is known, for lack of DWARF; build with -g, or give the "
                             "debug file to 'farstack debuginfo add'");
    report_lines(&profile, context->function, request->order, request->limit, &context->table);
    return true;
}

bool handle_timeline(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    struct profile_request shape = {
        .detail = PROFILE_SUMS,
        .function = context->function,
        .time_steps = request->steps ?: DEFAULT_TIMELINE_STEPS,
        .step_s = request->step_s,
    };
    SCOPED(profile) profile = {0};
    if (!report_load(context, shape, &profile, err))
        return false;
    if (request->step_s && profile.step_s > request->step_s)
        report_note(context,
                    "a step is %" PRId64 " s, so that it holds whole buckets and there "
                    "are at most %d",
                    profile.step_s, PROFILE_MAX_STEPS);
    struct timeline_settings settings = {
        .has_function = context->function != NULL,
        .has_bars = request->format == RENDER_TABLE,
        .limit = request->limit,
    };
    report_timeline(&profile, settings, &context->table);
    return true;
}

bool handle_diff(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    SCOPED(profile) base = {0};
    SCOPED(profile) to = {0};
    if (!report_load_comparison(context, &base, &to, err))
        return false;
    struct diff_settings settings = {
        .cost = request->order, .ranks_by_share = request->ranks_by_share, .limit = request->limit};
    report_diff(&base, &to, settings, &context->table);
    return true;
}

bool handle_outliers(struct report_context *context, struct error *err)
{
    const char *key = context->request->group_by ?: field_names[FIELD_HOST];
    struct profile_request shape = {.detail = PROFILE_LEAVES, .group_by = key};
    SCOPED(profile) profile = {0};
    if (!report_load(context, shape, &profile, err))
        return false;
    note_if_no_sample_has_key(context, &profile, key);
    report_outliers(&profile, key, context->request->limit, &context->table);
    size_t groups = table_row_count(&context->table) + context->table.omitted_rows;
    if (groups > 0 && groups < MIN_OUTLIER_GROUPS)
        report_note(
            context,
            "it takes %d values of '%s' to tell what is usual; 'farstack diff' compares two",
            MIN_OUTLIER_GROUPS, key);
    return true;
}

static bool list_binaries(struct report_context *context, bool only_missing, struct error *err)
{
    const struct report_request *request = context->request;
    struct profile_request shape = {.modules_by_build_id = true};
    SCOPED(profile) profile = {0};
    SCOPED(table) binaries = {0};
    if (!report_load(context, shape, &profile, err) ||
        !source_binaries(context->source, &binaries, err))
        return false;
    struct binaries_settings settings = {
        .only_missing = only_missing, .order = request->order, .limit = request->limit};
    report_binaries(&profile, &binaries, settings, &context->table);
    if (only_missing && table_row_count(&context->table) > 0)
        report_note(
            context,
            "'farstack debuginfo add PATH' gives these their files, and names past samples");
    else if (only_missing && !profile.why_empty)
        report_note(context, "no binary in these samples lacks a file");
    return true;
}

bool handle_binaries(struct report_context *context, struct error *err)
{
    return list_binaries(context, false, err);
}

bool handle_missing(struct report_context *context, struct error *err)
{
    return list_binaries(context, true, err);
}

bool handle_export(struct report_context *context, struct error *err)
{
    const struct export_format *format = export_format_of(context->request);
    struct profile_request shape = {
        .detail = format->detail,
        .group_by = format->is_by_thread ? field_names[FIELD_THREAD] : NULL,
    };
    SCOPED(profile) profile = {0};
    return report_load(context, shape, &profile, err) && format->write(context, &profile, err);
}

bool handle_flame(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    SCOPED(profile) base = {0};
    SCOPED(profile) profile = {0};
    bool is_loaded = request->compares
                         ? report_load_comparison(context, &base, &profile, err)
                         : report_load(context, (struct profile_request){0}, &profile, err);
    if (!is_loaded)
        return false;
    struct flame_settings settings = {
        .is_inverted = request->is_inverted,
        .max_nodes = (request->max_nodes ?: DEFAULT_FLAME_NODES) + request->zoom.count,
        .zoom = request->zoom.items,
        .zoom_depth = request->zoom.count,
    };
    flame_json_write(&profile, request->compares ? &base : NULL, settings, context->output->out);
    return true;
}

static void write_status_sections(struct renderer *renderer, const struct status *status)
{
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++) {
        const struct table *table = &status->sections[i];
        if (renderer->format == RENDER_JSON)
            fprintf(renderer->out, "%s\"%s\": ", i ? ", " : "{", status_section_names[i]);
        else
            fprintf(renderer->out, "%s%s:%s\n", i ? "\n" : "", status_section_names[i],
                    table_row_count(table) ? "" : " none");
        render_table(renderer, table);
    }
    if (renderer->format == RENDER_JSON)
        fputs("}\n", renderer->out);
}

bool handle_status(struct report_context *context, struct error *err)
{
    SCOPED(status) status = {0};
    if (!source_status(context->source, &context->request->status, &status, err))
        return false;
    json_object_update_new(context->output->summary,
                           json_pack("{sI sI sb}", "silent_hosts",
                                     (json_int_t)status_silent_hosts(&status), "lost_samples",
                                     (json_int_t)status_lost_samples(&status),
                                     "is_forwarding_failing", status.forwarding_error != NULL));
    if (status.forwarding_error)
        report_note(context, "forwarding is failing: %s", status.forwarding_error);
    if (context->request->format == RENDER_CSV)
        render_table(&context->renderer, &status.sections[STATUS_HOSTS]);
    else
        write_status_sections(&context->renderer, &status);
    return true;
}

bool handle_pending(struct report_context *context, struct error *err)
{
    struct pending_work pending;
    if (!context->source->methods->pending(context->source, &pending, err))
        return false;
    json_auto_t *body = pending_to_json(&pending);
    json_dumpf(body, context->output->out, 0);
    fputc('\n', context->output->out);
    return true;
}

/* Adds a row for each stored value of one kind. The request's limit applies to each kind. */
static bool add_choices(struct report_context *context, unsigned kind, const char *kind_name,
                        struct error *err)
{
    SCOPED(names) values = {0};
    if (!context->source->methods->values(context->source, kind, &values, err))
        return false;
    size_t room = context->request->limit ?: SIZE_MAX;
    ARRAY_EACH (value, values.list) {
        if (!**value)
            continue;
        if (room == 0) {
            context->table.omitted_rows++;
            continue;
        }
        table_add_text(&context->table, kind_name);
        table_add_text(&context->table, *value);
        room--;
    }
    return true;
}

/* Lists the values that the web page offers in its filters. */
bool handle_choices(struct report_context *context, struct error *err)
{
    static const enum field fields[] = {FIELD_HOST, FIELD_SERVICE, FIELD_COMM, FIELD_STATE};
    table_add_column(&context->table, "kind", "kind", COLUMN_PLAIN);
    table_add_column(&context->table, "value", "value", COLUMN_PLAIN);
    if (!add_choices(context, VALUES_OF_EVENTS, "event", err))
        return false;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!add_choices(context, fields[i], field_names[fields[i]], err))
            return false;
    return add_choices(context, VALUES_OF_LABELS, "label", err);
}

/* Lists the example queries for the source's dialect of SQL. Each query starts with a comment,
 * whose first line is its title. */
bool handle_examples(struct report_context *context, struct error *err)
{
    (void)err;
    struct table *table = &context->table;
    table_add_column(table, "name", "name", COLUMN_PLAIN);
    table_add_column(table, "title", "title", COLUMN_PLAIN);
    table_add_column(table, "sql", NULL, COLUMN_PLAIN);
    const char *const *example =
        context->address->clickhouse.url ? clickhouse_examples : schema_examples;
    for (; *example; example += 2) {
        const char *title = example[1] + strspn(example[1], "- ");
        table_add_text(table, example[0]);
        table_add_text_n(table, title, strcspn(title, "\n"));
        table_add_text(table, example[1]);
    }
    return true;
}

bool handle_sql(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    struct sql_request sql = {.text = request->sql ?: "",
                              .limit = request->limit,
                              .is_restricted = request->restricts_sql};
    return context->source->methods->sql(context->source, &sql, &context->renderer, err);
}
