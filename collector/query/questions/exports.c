/* Whole profiles: files for other tools, and the flame graph for the web page. */
#include "collector/query/export/flame_json.h"
#include "collector/query/export/folded.h"
#include "collector/query/export/pprof.h"
#include "collector/query/export/svg.h"
#include "collector/query/questions/offline_page.h"
#include "collector/query/questions/sides.h"

enum {
    DEFAULT_NODES = 20000,
    MAX_NODES = 1000000,
};

enum export_format {
    EXPORT_FOLDED,
    EXPORT_PPROF,
    EXPORT_SVG,
    EXPORT_HTML,
};

static const struct option_spec export_options[] = {
    {"format", "FORMAT", "folded (default), pprof, svg or html"},
    {"weight", NULL, "folded: write weights (nanoseconds for clocks) instead of sample counts"},
    {"invert", NULL, "svg: start from the leaves"},
    {0},
};

static const struct option_spec flame_options[] = {
    {"invert"},         {"nodes", "N"},   {"zoom", "NAME", .repeats = true},
    {"base", "FILTER"}, {"to", "FILTER"}, {0},
};

static bool answer_export(struct inquiry *inquiry, struct error *err)
{
    static const char *const names[] = {"folded", "pprof", "svg", "html", NULL};
    static const char *const types[] = {"text/plain; charset=utf-8", "application/octet-stream",
                                        "image/svg+xml", "text/html; charset=utf-8"};
    enum export_format format;
    if (!inquiry_choose(inquiry, "format", names, &format, err))
        return false;
    inquiry->content_type = types[format];
    if (format == EXPORT_HTML)
        return offline_page_write(inquiry, err);
    if (format == EXPORT_PPROF && inquiry->terminal_width)
        return error_set(err, ERROR_USAGE, "pprof is not text; name a file with -o, or use a pipe");

    SCOPED(profile) profile = {0};
    struct profile_request request = {
        .detail = format == EXPORT_PPROF ? PROFILE_LINES : PROFILE_FUNCTIONS,
        .group_by = format == EXPORT_SVG ? NULL : field_names[FIELD_THREAD],
    };
    if (!inquiry_load(inquiry, request, &profile, err))
        return false;
    if (format == EXPORT_PPROF)
        return pprof_write(&profile, inquiry->out, err);
    if (format == EXPORT_SVG)
        svg_write(&profile, options_flag(inquiry->options, "invert"), inquiry->out);
    else
        folded_write(&profile,
                     (struct folded_settings){options_flag(inquiry->options, "weight"),
                                              inquiry->terminal_width > 0},
                     inquiry->out);
    return true;
}

static bool answer_flame(struct inquiry *inquiry, struct error *err)
{
    const struct options *options = inquiry->options;
    bool compares = options_text(options, "base", NULL) || options_text(options, "to", NULL);
    uint64_t nodes = DEFAULT_NODES;
    SCOPED(sides) sides = {0};
    if (!options_count(options, "nodes", 1, MAX_NODES, &nodes, err) ||
        !(compares ? sides_load(&sides, inquiry, err)
                   : inquiry_load(inquiry, (struct profile_request){0}, &sides.to, err)))
        return false;
    AUTO_FREE ARRAY(const char *) zoom = {0};
    for (const struct option_value *name = NULL; (name = options_next(options, "zoom", name));)
        ARRAY_PUSH(zoom, name->text);
    struct flame_settings settings = {options_flag(options, "invert"), nodes + zoom.count,
                                      zoom.items, zoom.count};
    flame_json_write(&sides.to, compares ? &sides.base : NULL, settings, inquiry->out);
    return true;
}

const struct question export_question = {"export", {export_options, filter_options}, answer_export};
const struct question flame_question = {"flame", {flame_options, filter_options}, answer_flame};
