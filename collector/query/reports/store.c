/* The reports that load no stacks: status, pending work, the values for filters, and SQL. */
#include "collector/query/reports/context.h"
#include "collector/store/directory.h"

/* The build generates these from schema/. Each lists a name and a text for every example, and ends
 * with NULL. */
extern const char *const schema_examples[], *const clickhouse_examples[];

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

static void note_warnings(struct report_context *context)
{
    const struct source_address *address = context->address;
    AUTO_FREE char *text = address->clickhouse.url ? NULL : store_read_warnings(address->data_dir);
    json_int_t count = 0;
    for (char *rest = text; rest && *rest; count++)
        report_note(context, "warning: %s", strsep(&rest, "\n"));
    json_object_set_new(context->output->summary, "warnings", json_integer(count));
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
    note_warnings(context);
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
    struct sql_request sql = {request->sql ?: "", request->limit, request->restricts_sql};
    return context->source->methods->sql(context->source, &sql, &context->renderer, err);
}
