/* The reports on the store itself: status, pending work, the values for filters, and SQL. */
#include "collector/query/reports/lists.h"
#include "collector/query/reports/programs.h"
#include "collector/store/directory.h"
#include "shared/base/clock.h"

enum {
    /* Counting unnamed code takes a profile, so `status` reads only this much of the samples. */
    UNNAMED_CODE_RANGE_S = 60 * 60,
    SHOWN_HOSTS = 2,
    SHOWN_VERSIONS = 3,
    SHOWN_RUNTIME_ROWS = 20,
    NOTED_PROBLEMS = 5,
};

/* The build generates these from schema/. Each lists a name and a text for every example, and ends
 * with NULL. */
extern const char *const schema_examples[], *const clickhouse_examples[];

static void write_status_sections(struct renderer *renderer, const struct status *status)
{
    bool is_object = renderer->format == RENDER_JSON && renderer->shape == SHAPE_OBJECTS;
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++) {
        const struct table *table = &status->sections[i];
        renderer->table_name = status_section_names[i];
        if (is_object)
            fprintf(renderer->out, "%s\"%s\": ", i ? ", " : "{", status_section_names[i]);
        else if (renderer->format == RENDER_TABLE)
            fprintf(renderer->out, "%s%s:%s\n", i ? "\n" : "", status_section_names[i],
                    table_row_count(table) ? "" : " none");
        render_table(renderer, table);
        if (table->omitted_rows > 0)
            fprintf(renderer->out, "and %zu more, which --format json lists\n",
                    table->omitted_rows);
    }
    if (is_object)
        fputs("}\n", renderer->out);
}

/* A failure of forwarding is left out, because the status has it even when no collector runs. */
static void note_warnings(struct report_context *context, const struct warning_list *warnings)
{
    json_int_t count = 0;
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++) {
        if (!*warnings->texts[kind] || kind == WARNING_FORWARDING)
            continue;
        report_note(context, "warning: %s", warnings->texts[kind]);
        count++;
    }
    json_object_set_new(context->output->summary, "warnings", json_integer(count));
}

/* If the database cannot be read, a warning may be the only thing that says why. */
static bool read_status(struct report_context *context, struct status *status,
                        struct warning_list *warnings, struct error *err)
{
    if (!context->address->clickhouse.url)
        store_read_warnings(context->address->data_dir, warnings);
    context->source = source_create(context->address, err);
    if (context->source && source_status(context->source, &context->request->status, status, err))
        return true;
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++)
        if (*warnings->texts[kind])
            return error_wrap(err, "%s. The status cannot be read", warnings->texts[kind]);
    return false;
}

static void add_generator(struct table *table, const struct generator *generator,
                          const struct profile *profile, enum render_format format)
{
    table_add_text_or_null(table, generator->name);
    table_add_text_or_null(table, generator->path);
    table_add_text(table, profile->event);
    table_add_integer(table, profile->start_time);
    table_add_integer(table, (int64_t)generator->self.count);
    table_add_integer(table, (int64_t)generator->total.count);
    table_add_real(table, profile_percent(profile, generator->total));
    lists_add_cell(table, &generator->hosts, SHOWN_HOSTS, format);
    table_add_text(table, generator->advice);
}

/* Counts the samples from --since on, or else those of the last hour that has any. */
static bool count_unnamed_code(struct report_context *context, struct table *table,
                               struct error *err)
{
    struct filter filter = {.has_since = true, .since = context->request->status.losses_since};
    if (filter.since == INT64_MIN) {
        int64_t start, end;
        if (!context->source->methods->span(context->source, &start, &end, err))
            return false;
        /* One host's clock may be far ahead. */
        filter.since = MIN(end, clock_wall_ms() / 1000) - UNNAMED_CODE_RANGE_S;
    }
    struct profile *profile = &context->profile;
    if (!source_profile(context->source, &(struct profile_request){&filter, PROGRAMS_SHAPE},
                        profile, err))
        return false;
    SCOPED(programs) programs = {0};
    programs_read(&programs, profile, (const char *const *)profile->modules.list.items);
    ARRAY_EACH (generator, programs.generators)
        add_generator(table, generator, profile, context->request->format);
    programs_note_advice(&programs, context);
    return true;
}

static void add_runtimes(struct table *table, const struct runtime_groups *runtimes,
                         enum render_format format)
{
    size_t count = table_apply_limit(table, runtimes->list.count,
                                     format == RENDER_TABLE ? SHOWN_RUNTIME_ROWS : 0);
    for (size_t i = 0; i < count; i++) {
        const struct runtime_group *group = &runtimes->list.items[i];
        table_add_text(table, group->name);
        lists_add_cell(table, &group->versions, SHOWN_VERSIONS, format);
        lists_add_cell(table, &group->paths, 1, format);
        lists_add_cell(table, &group->hosts, SHOWN_HOSTS, format);
        table_add_integer(table, group->sampled);
        table_add_integer(table, group->unread);
        table_add_real_or_null(table, group->sampled > 0,
                               100.0 * (double)(group->sampled - group->unread) /
                                   (double)MAX(group->sampled, 1));
        table_add_text_or_null(table, group->problem);
    }
}

/* A terminal cuts off the table's long texts, and the remedy is at the end of a problem. */
static void note_runtime_problems(struct report_context *context,
                                  const struct runtime_groups *runtimes)
{
    for (size_t i = 0; i < MIN(runtimes->list.count, NOTED_PROBLEMS); i++) {
        const struct runtime_group *group = &runtimes->list.items[i];
        if (!*group->problem)
            continue;
        SCOPED_BUFFER hosts = {0};
        lists_append_text(&hosts, &group->hosts, SHOWN_HOSTS);
        report_note(context, "%s frames are missing on %s: %s", group->name, buffer_string(&hosts),
                    group->problem);
    }
}

bool handle_status(struct report_context *context, struct error *err)
{
    SCOPED(status) status = {0};
    struct warning_list warnings = {0};
    if (!read_status(context, &status, &warnings, err))
        return false;
    json_object_update_new(context->output->summary,
                           json_pack("{sI sI sb}", "silent_hosts",
                                     (json_int_t)status_silent_hosts(&status), "lost_samples",
                                     (json_int_t)status_lost_samples(&status),
                                     "is_forwarding_failing", status.forwarding_error != NULL));
    note_warnings(context, &warnings);
    if (status_surplus_samples(&status) > 0)
        report_note(context,
                    "%jd samples are '" LOSS_SAMPLED_TWICE
                    "': several agents sampled the same processes at once, "
                    "and their time counts once",
                    (intmax_t)status_surplus_samples(&status));
    if (status.forwarding_error)
        report_note(context, "forwarding is failing: %s", status.forwarding_error);
    add_runtimes(&status.sections[STATUS_RUNTIMES], &status.runtimes, context->request->format);
    note_runtime_problems(context, &status.runtimes);
    /* The rest of the status is most needed when the samples cannot be read. */
    struct error failure;
    if (status.has_anonymous_code && context->request->format != RENDER_CSV &&
        !count_unnamed_code(context, &status.sections[STATUS_UNNAMED_CODE], &failure))
        report_note(context, "generated code without a name was not counted: %s", failure.text);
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

/* Adds a row for each stored event, host, label or other `kind` of value, up to the row limit. */
static bool add_choices(struct report_context *context, unsigned kind, const char *kind_name,
                        struct error *err)
{
    SCOPED(names) values = {0};
    if (!context->source->methods->values(context->source, kind, &context->request->filter, &values,
                                          err))
        return false;
    size_t room = context->request->limit ?: SIZE_MAX;
    ARRAY_EACH (value, values.list) {
        if (**value && room == 0) {
            context->table.omitted_rows++;
        } else if (**value) {
            table_add_text(&context->table, kind_name);
            table_add_text(&context->table, *value);
            room--;
        }
    }
    return true;
}

/* Lists the values that the web page offers in its filters, for the request's range of time. */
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
    struct sql_request sql = {request->sql ?: "", request->limit, request->restricts_sql,
                              request->sql_choices};
    return context->source->methods->sql(context->source, &sql, &context->renderer, err);
}
