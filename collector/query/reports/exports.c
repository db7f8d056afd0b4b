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
                             struct flame_settings settings)
{
    AUTO_FREE char *body = NULL;
    size_t size;
    SCOPED(renderer) renderer = {open_memstream(&body, &size), RENDER_JSON};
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

/* Returns the responses that depend on which frames are shown, or NULL as make_response does. */
static json_t *make_stack_responses(const struct profile *profile, size_t max_nodes)
{
    SCOPED(table) top = {0};
    SCOPED(table) lines = {0};
    report_functions(profile, REPORT_BY_TOTAL, HTML_MAX_ROWS, RENDER_JSON, &top);
    report_lines(profile, false, REPORT_BY_TOTAL, HTML_MAX_ROWS, &lines);
    struct flame_settings upright = {false, max_nodes}, inverted = {true, max_nodes};
    return json_pack("{so so so so}", "flame", make_response(profile, NULL, upright),
                     "flame_inverted", make_response(profile, NULL, inverted), "top",
                     make_response(profile, &top, upright), "lines",
                     make_response(profile, &lines, upright));
}

static bool add_response(json_t *responses, const char *name, json_t *response, struct error *err)
{
    return json_object_set_new(responses, name, response) == 0 ||
           error_set(err, ERROR_INPUT, "a stored name is not valid text");
}

/* Writes the web page as one file that works offline. The file holds the responses that the live
 * page would request from a server. If it shows all frames and some are a runtime's, it also holds
 * those for the other choices of the Frames control, under the name of each choice. */
static bool write_html(struct report_context *context, struct error *err)
{
    struct filter filter = context->request->filter; /* The copy shares the request's memory. */
    bool has_choice = context->profile.languages && filter.frames == SHOW_ALL_FRAMES;
    size_t max_nodes = HTML_MAX_NODES / (has_choice ? SHOWN_FRAMES_COUNT : 1);
    json_auto_t *responses = make_stack_responses(&context->profile, max_nodes);

    struct profile_request shape = {&filter, PROFILE_SUMS, .time_steps = HTML_TIMELINE_STEPS};
    SCOPED(profile) other = {0};
    SCOPED(table) timeline = {0};
    if (!source_profile(context->source, &shape, &other, err))
        return false;
    report_timeline(&other, &(struct report_request){.format = RENDER_JSON}, &timeline);
    if (!add_response(responses, "timeline",
                      make_response(&other, &timeline, (struct flame_settings){0}), err))
        return false;

    shape = (struct profile_request){&filter, PROFILE_LINES};
    while (has_choice && ++filter.frames < SHOWN_FRAMES_COUNT)
        if (!source_profile(context->source, &shape, &other, err) ||
            !add_response(responses, shown_frames_names[filter.frames],
                          make_stack_responses(&other, max_nodes), err))
            return false;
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
