#include "collector/query/exports.h"

#include "collector/query/context.h"
#include "collector/query/export/flame.h"
#include "collector/query/export/folded.h"
#include "collector/query/export/pprof.h"
#include "collector/query/export/svg.h"
#include "collector/query/reports/function.h"
#include "collector/query/reports/timeline.h"
#include "collector/web/page.h"
#include "shared/base/text.h"

/* These limits keep an exported web page to a few megabytes. */
enum {
    HTML_MAX_NODES = 150000,
    HTML_MAX_ROWS = 5000,
    HTML_TIMELINE_STEPS = 120,
};

static bool write_folded(struct report_context *context, const struct profile *profile,
                         struct error *err)
{
    (void)err;
    struct folded_settings settings = {.weights = context->request->writes_weights,
                                       .is_terminal = context->output->terminal_width > 0};
    folded_write(profile, settings, context->output->out);
    return true;
}

static bool write_pprof(struct report_context *context, const struct profile *profile,
                        struct error *err)
{
    return pprof_write(profile, context->output->out, err);
}

static bool write_svg(struct report_context *context, const struct profile *profile,
                      struct error *err)
{
    (void)err;
    svg_write(profile, context->request->is_inverted, context->output->out);
    return true;
}

/* Collects in memory the JSON that the HTTP API would send as the body of a response. */
struct response_capture {
    char *body;
    size_t size;
    FILE *out;
};

static FILE *capture_begin(struct response_capture *capture)
{
    capture->out = open_memstream(&capture->body, &capture->size);
    assert(capture->out);
    return capture->out;
}

/* Returns the response as {"summary": ..., "body": ...}, or NULL if the body is not valid JSON. */
static json_t *capture_end(struct response_capture *capture, const struct profile *profile,
                           size_t omitted_rows)
{
    fclose(capture->out);
    AUTO_FREE char *body = capture->body;
    json_t *summary = report_summarize_profile(profile);
    json_object_update_new(
        summary, json_pack("{s[] sI}", "notes", "omitted_rows", (json_int_t)omitted_rows));
    return json_pack("{so so}", "summary", summary, "body", json_loads(body, 0, NULL));
}

static json_t *flame_response(const struct profile *profile, bool is_inverted)
{
    struct response_capture capture;
    struct flame_settings settings = {.is_inverted = is_inverted, .max_nodes = HTML_MAX_NODES};
    flame_json_write(profile, NULL, settings, capture_begin(&capture));
    return capture_end(&capture, profile, 0);
}

static json_t *table_response(const struct profile *profile, const struct table *table)
{
    struct response_capture capture;
    SCOPED(renderer) renderer = {capture_begin(&capture), RENDER_JSON};
    render_table(&renderer, table);
    return capture_end(&capture, profile, table->omitted_rows);
}

/* Writes the web page as one file that works offline. The file holds the responses that the live
 * page would request from a server. */
static bool write_html(struct report_context *context, const struct profile *profile,
                       struct error *err)
{
    struct profile_request shape = {.filter = &context->request->filter,
                                    .detail = PROFILE_SUMS,
                                    .time_steps = HTML_TIMELINE_STEPS};
    SCOPED(profile) by_time = {0};
    if (!source_profile(context->source, &shape, &by_time, err))
        return false;
    SCOPED(table) top = {0};
    SCOPED(table) lines = {0};
    SCOPED(table) timeline = {0};
    report_functions(profile, REPORT_BY_TOTAL, HTML_MAX_ROWS, &top);
    report_lines(profile, NULL, REPORT_BY_TOTAL, HTML_MAX_ROWS, &lines);
    report_timeline(&by_time, (struct timeline_settings){0}, &timeline);
    json_auto_t *responses =
        json_pack("{so so so so so}", "flame", flame_response(profile, false), "flame_inverted",
                  flame_response(profile, true), "top", table_response(profile, &top), "lines",
                  table_response(profile, &lines), "timeline", table_response(&by_time, &timeline));
    if (!responses)
        return error_set(err, ERROR_INPUT, "a stored name is not valid text");
    page_write(responses, context->output->out);
    return true;
}

const char export_formats_help[] = "folded (default), pprof, svg or html";

const struct export_format export_formats[] = {
    {
        .name = "folded",
        .content_type = "text/plain; charset=utf-8",
        .detail = PROFILE_FUNCTIONS,
        .is_by_thread = true,
        .write = write_folded,
    },
    {
        .name = "pprof",
        .content_type = "application/octet-stream",
        .file_endings = {".pprof", ".pb.gz"},
        .is_binary = true,
        .detail = PROFILE_LINES,
        .is_by_thread = true,
        .write = write_pprof,
    },
    {
        .name = "svg",
        .content_type = "image/svg+xml",
        .file_endings = {".svg"},
        .detail = PROFILE_FUNCTIONS,
        .write = write_svg,
    },
    {
        .name = "html",
        .content_type = "text/html; charset=utf-8",
        .file_endings = {".html"},
        .detail = PROFILE_LINES,
        .write = write_html,
    },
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
