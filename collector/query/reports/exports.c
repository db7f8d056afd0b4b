#include "collector/query/exports.h"

#include "collector/query/export/flame.h"
#include "collector/query/export/folded.h"
#include "collector/query/export/pprof.h"
#include "collector/query/reports/ranking.h"
#include "collector/web/page.h"
#include "shared/base/text.h"

enum {
    DEFAULT_FLAME_NODES = 20000,
    /* These limits keep an exported web page to a few megabytes. */
    HTML_MAX_NODES = 150000,
    HTML_MAX_ROWS = 5000,
    HTML_TIMELINE_STEPS = 120,
};

static bool write_folded(struct report_context *context, struct error *err)
{
    (void)err;
    struct folded_settings settings = {.weights = context->request->writes_weights,
                                       .is_terminal = context->output->terminal_width > 0};
    folded_write(&context->profile, settings, context->output->out);
    return true;
}

static bool write_pprof(struct report_context *context, struct error *err)
{
    return pprof_write(&context->profile, context->output->out, err);
}

static bool write_svg(struct report_context *context, struct error *err)
{
    (void)err;
    svg_write(&context->profile, context->request->is_inverted, context->output->out);
    return true;
}

/* Returns what the HTTP API would send, as {"summary": ..., "body": ...}, or NULL if the body is
 * not valid JSON. The body is the table, or the profile's flame graph if `table` is NULL. */
static json_t *make_response(const struct profile *profile, const struct table *table,
                             bool is_inverted)
{
    AUTO_FREE char *body = NULL;
    size_t size;
    SCOPED(renderer) renderer = {open_memstream(&body, &size), RENDER_JSON};
    struct flame_settings settings = {.is_inverted = is_inverted, .max_nodes = HTML_MAX_NODES};
    assert(renderer.out);
    if (table)
        render_table(&renderer, table);
    else
        flame_json_write(profile, NULL, settings, renderer.out);
    fclose(renderer.out);
    json_t *summary = report_summarize_profile(profile);
    json_int_t omitted = table ? (json_int_t)table->omitted_rows : 0;
    json_object_update_new(summary, json_pack("{so sI}", "notes", report_describe_profile(profile),
                                              "omitted_rows", omitted));
    return json_pack("{so so}", "summary", summary, "body", json_loads(body, 0, NULL));
}

/* Writes the web page as one file that works offline. The file holds the responses that the live
 * page would request from a server. */
static bool write_html(struct report_context *context, struct error *err)
{
    const struct profile *profile = &context->profile;
    struct profile_request shape = {&context->request->filter, PROFILE_SUMS,
                                    .time_steps = HTML_TIMELINE_STEPS};
    SCOPED(profile) by_time = {0};
    if (!source_profile(context->source, &shape, &by_time, err))
        return false;
    SCOPED(table) top = {0};
    SCOPED(table) lines = {0};
    SCOPED(table) timeline = {0};
    report_functions(profile, REPORT_BY_TOTAL, HTML_MAX_ROWS, &top);
    report_lines(profile, NULL, REPORT_BY_TOTAL, HTML_MAX_ROWS, &lines);
    report_timeline(&by_time, &(struct report_request){.format = RENDER_JSON}, &timeline);
    json_auto_t *responses = json_pack(
        "{so so so so so}", "flame", make_response(profile, NULL, false), "flame_inverted",
        make_response(profile, NULL, true), "top", make_response(profile, &top, false), "lines",
        make_response(profile, &lines, false), "timeline",
        make_response(&by_time, &timeline, false));
    if (!responses)
        return error_set(err, ERROR_INPUT, "a stored name is not valid text");
    page_write(responses, context->output->out);
    return true;
}

const char export_formats_help[] = "folded (default), pprof, svg or html";

const struct export_format export_formats[] = {
    {"folded", "text/plain; charset=utf-8", .detail = PROFILE_FUNCTIONS, .is_by_thread = true,
     .write = write_folded},
    {"pprof", "application/octet-stream", .file_endings = {".pprof", ".pb.gz"}, .is_binary = true,
     .detail = PROFILE_LINES, .is_by_thread = true, .write = write_pprof},
    {"svg", "image/svg+xml", {".svg"}, .detail = PROFILE_FUNCTIONS, .write = write_svg},
    {"html", "text/html; charset=utf-8", {".html"}, .detail = PROFILE_LINES, .write = write_html},
    {0},
};

const struct export_format *export_format_for_path(const char *path)
{
    for (const struct export_format *format = export_formats; format->name; format++)
        for (size_t i = 0; i < COUNT_OF(format->file_endings); i++)
            if (format->file_endings[i] && text_ends_with(path, format->file_endings[i]))
                return format;
    return NULL;
}

bool handle_export(struct report_context *context, struct error *err)
{
    const struct export_format *format = export_format_of(context->request);
    struct profile_request shape = {.detail = format->detail};
    shape.group_by = format->is_by_thread ? field_names[FIELD_THREAD] : NULL;
    return report_load(context, shape, err) && format->write(context, err);
}

bool handle_flame(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    bool is_loaded = request->compares
                         ? report_load_comparison(context, err)
                         : report_load(context, (struct profile_request){0}, err) != NULL;
    if (!is_loaded)
        return false;
    size_t max_nodes = (request->max_nodes ?: DEFAULT_FLAME_NODES) + request->zoom.count;
    struct flame_settings settings = {request->is_inverted, max_nodes, request->zoom.items,
                                      request->zoom.count};
    flame_json_write(&context->profile, request->compares ? &context->base : NULL, settings,
                     context->output->out);
    return true;
}
