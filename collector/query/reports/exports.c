#include "collector/query/exports.h"

#include <math.h>

#include "collector/query/export/flame_json.h"
#include "collector/query/export/folded.h"
#include "collector/query/export/pprof.h"
#include "collector/query/export/selection.h"
#include "collector/query/export/svg.h"
#include "collector/query/reports/compiler_profiles.h"
#include "collector/query/reports/go_start_lines.h"
#include "collector/query/reports/ranking.h"
#include "collector/web/page.h"
#include "shared/base/text.h"

enum {
    DEFAULT_FLAME_NODES = 20000,
    /* These limits keep an exported web page to some megabytes. The top-down graph may have twice
     * the nodes, because a search takes its share from that one. */
    HTML_MAX_NODES = 150000,
    HTML_MAX_ROWS = 5000,
    HTML_TIMELINE_STEPS = 120,
};

/* Folded counts get a note if they misplace more than this part of the weight. */
#define MAX_COUNT_SKEW 0.01

/* Returns the part of the weight that would be put in the wrong stacks if all samples weighed the
 * same. */
static double count_skew(const struct profile *profile)
{
    double skew = 0;
    ARRAY_EACH (sample, profile->samples)
        skew += fabs((double)sample->cost.count / (double)MAX(profile->kept.count, 1) -
                     (double)sample->cost.weight / (double)MAX(profile->kept.weight, 1));
    return skew / 2;
}

static bool write_folded(struct report_context *context, struct error *err)
{
    (void)err;
    if (!context->request->writes_weights && count_skew(&context->profile) > MAX_COUNT_SKEW)
        report_note(context, "these samples differ in weight, so their counts give other shares "
                             "than the reports do; --weight writes the weights");
    struct folded_settings settings = {.weights = context->request->writes_weights,
                                       .is_terminal = context->output->terminal_width > 0};
    folded_write(&context->profile, settings, context->output->out);
    return true;
}

static bool write_pprof(struct report_context *context, struct error *err)
{
    go_start_lines_complete(context);
    AUTO_FREE char *selection = selection_describe(&context->request->filter, &context->profile);
    return pprof_write(&context->profile, selection, context->output->out, err);
}

static bool write_svg(struct report_context *context, struct error *err)
{
    (void)err;
    AUTO_FREE char *selection = selection_describe(&context->request->filter, &context->profile);
    svg_write(&context->profile, selection, context->request->is_inverted, context->output->out);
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
    if (table) {
        render_table(&renderer, table);
    } else {
        AUTO_FREE struct flame flame = flame_build(profile, NULL, settings);
        flame_json_write(&flame, profile, NULL, renderer.out);
    }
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
    struct flame_settings upright = {.splits_modules = true, .max_nodes = 2 * max_nodes};
    struct flame_settings inverted = {
        .is_inverted = true, .splits_modules = true, .max_nodes = max_nodes};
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
    AUTO_FREE char *selection = selection_describe(&context->request->filter, &context->profile);
    json_object_update_new(responses, json_pack("{ss sb}", "selection", selection, "is_inverted",
                                                context->request->is_inverted));
    page_write(responses, context->output->out);
    return true;
}

const char export_formats_help[] = "folded (default), pprof, svg, html, llvm-sample or bolt";

const struct export_format export_formats[] = {
    {"folded", "text/plain; charset=utf-8", .detail = PROFILE_FUNCTIONS, .is_by_thread = true,
     .write = write_folded},
    {"pprof", "application/octet-stream", .file_endings = {".pprof", ".pb.gz", ".pgo"},
     .is_binary = true, .detail = PROFILE_LINES, .is_by_thread = true, .write = write_pprof},
    {"svg",
     "image/svg+xml",
     {".svg"},
     .detail = PROFILE_FUNCTIONS,
     .can_invert = true,
     .write = write_svg},
    {"html",
     "text/html; charset=utf-8",
     {".html"},
     .detail = PROFILE_LINES,
     .can_invert = true,
     .write = write_html},
    {"llvm-sample", "text/plain; charset=utf-8", .detail = PROFILE_LINES, .is_for_one_binary = true,
     .write = write_llvm_sample},
    {"bolt",
     "text/plain; charset=utf-8",
     {".fdata"},
     .detail = PROFILE_LINES,
     .is_for_one_binary = true,
     .write = write_bolt},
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
    if (context->request->module && !format->is_for_one_binary)
        return error_set(err, ERROR_USAGE, "--module goes only with --format llvm-sample or bolt");
    struct profile_request shape = {.detail = format->detail};
    shape.group_by = format->is_by_thread ? field_names[FIELD_THREAD] : NULL;
    if (!report_load(context, shape, err) || !format->write(context, err))
        return false;
    if (context->profile.why_empty)
        report_note(context, "the export has no samples");
    else if (context->request->is_inverted && !format->can_invert)
        report_note(context, "--invert is ignored: %s has no direction, so invert it in its viewer",
                    format->name);
    return true;
}

static bool write_flame(struct report_context *context, struct pattern *search, struct error *err)
{
    const struct report_request *request = context->request;
    bool is_loaded = request->compares
                         ? report_load_comparison(context, err)
                         : report_load(context, (struct profile_request){0}, err) != NULL;
    if (!is_loaded)
        return false;
    const struct profile *base = request->compares ? &context->base : NULL;
    struct flame_settings settings = {
        .is_inverted = request->is_inverted,
        .splits_modules = request->splits_modules,
        .max_nodes = (request->max_nodes ?: DEFAULT_FLAME_NODES) + request->zoom.count,
        .search = search,
        .zoom = request->zoom.items,
        .zoom_depth = request->zoom.count,
    };
    AUTO_FREE struct flame flame = flame_build(&context->profile, base, settings);
    if (search && !pattern_check(search, err))
        return error_wrap(err, "search");

    json_t *summary = context->output->summary;
    if (base)
        json_object_set_new(summary, "base_weight", json_integer((json_int_t)base->total.weight));
    if (search)
        json_object_set_new(summary, "matched_weight",
                            json_integer((json_int_t)flame.matched_weight));
    if (search && base)
        json_object_set_new(summary, "base_matched_weight",
                            json_integer((json_int_t)flame.base_matched_weight));
    flame_json_write(&flame, &context->profile, base, context->output->out);
    return true;
}

bool handle_flame(struct report_context *context, struct error *err)
{
    const char *text = context->request->search;
    struct pattern *search = text ? pattern_create(text, err) : NULL;
    if (text && !search)
        return error_wrap(err, "search");
    bool is_written = write_flame(context, search, err);
    pattern_destroy(search);
    return is_written;
}
