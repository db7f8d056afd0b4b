/* One function: its neighbours, its lines, and its cost over time. */
#include <inttypes.h>

#include "collector/query/questions/answering.h"
#include "collector/query/reports/function.h"
#include "collector/query/reports/timeline.h"
#include "shared/base/text.h"

enum {
    DEFAULT_STEPS = 40,
};

/* The command line takes the function as an operand. */
static const struct option_spec neighbours_options[] = {{"function", "NAME"}, {0}};

static const struct option_spec lines_options[] = {
    {"function", "NAME"},
    {"sort", "COST", "self (default) or total, which includes what a line calls"},
    {0},
};

static const struct option_spec timeline_options[] = {
    {"function", "NAME"},
    {"step", "TIME", "the length of a step, rounded up to whole buckets"},
    {"steps", "N", "instead, make at most about this many (default: 40)"},
    {0},
};

/* As it is stored, or NULL. The caller frees it. */
static char *copy_function(const struct inquiry *inquiry)
{
    const char *name = options_text(inquiry->options, "function", NULL);
    return name ? text_copy_utf8(name, strlen(name)) : NULL;
}

static bool list_neighbours(struct inquiry *inquiry, enum neighbours side, struct error *err)
{
    AUTO_FREE char *function = copy_function(inquiry);
    if (!function)
        return error_set(err, ERROR_USAGE, "name a function, as 'farstack top' shows it");
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    if (!listing_init(&listing, inquiry, err) ||
        !inquiry_load(inquiry, (struct profile_request){.function = function}, &profile, err))
        return false;
    report_neighbours(&profile, function, side, listing.limit, &listing.table);
    return listing_write(&listing, inquiry);
}

static bool answer_callers(struct inquiry *inquiry, struct error *err)
{
    return list_neighbours(inquiry, NEIGHBOURS_CALLERS, err);
}

static bool answer_callees(struct inquiry *inquiry, struct error *err)
{
    return list_neighbours(inquiry, NEIGHBOURS_CALLEES, err);
}

static bool has_lines(const struct profile *profile, const char *function)
{
    for (uint32_t i = 0; i < profile->sites.count; i++)
        if (profile->sites.items[i].line &&
            (!function || strcmp(profile_site_name(profile, i), function) == 0))
            return true;
    return false;
}

static bool answer_lines(struct inquiry *inquiry, struct error *err)
{
    AUTO_FREE char *function = copy_function(inquiry);
    struct profile_request request = {.detail = PROFILE_LINES, .function = function};
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    enum report_order order;
    if (!listing_init(&listing, inquiry, err) || !inquiry_order(inquiry, &order, err) ||
        !inquiry_load(inquiry, request, &profile, err))
        return false;
    if (!profile.why_empty && !has_lines(&profile, function))
        inquiry_note(inquiry, "no line is known, for lack of DWARF; build with -g, or give the "
                              "debug file to 'farstack debuginfo add'");
    report_lines(&profile, function, order, listing.limit, &listing.table);
    return listing_write(&listing, inquiry);
}

static bool read_steps(const struct options *options, struct profile_request *request,
                       struct error *err)
{
    uint64_t steps = DEFAULT_STEPS;
    int64_t step_ms = 0;
    if (!options_count(options, "steps", 1, PROFILE_MAX_STEPS, &steps, err) ||
        !options_duration(options, "step", &step_ms, err))
        return false;
    request->time_steps = (uint32_t)steps;
    request->step_s = step_ms / 1000 + (step_ms % 1000 > 0);
    if (step_ms > 0 || !options_text(options, "step", NULL))
        return true;
    error_set(err, ERROR_USAGE, "it must be more than 0");
    return options_blame(options, "step", err);
}

static bool answer_timeline(struct inquiry *inquiry, struct error *err)
{
    AUTO_FREE char *function = copy_function(inquiry);
    struct profile_request request = {.detail = PROFILE_SUMS, .function = function};
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    if (!listing_init(&listing, inquiry, err) || !read_steps(inquiry->options, &request, err) ||
        !inquiry_load(inquiry, request, &profile, err))
        return false;
    if (request.step_s && profile.step_s > request.step_s)
        inquiry_note(inquiry,
                     "a step is %" PRId64 " s, so that it holds whole buckets and there "
                     "are at most %d",
                     profile.step_s, PROFILE_MAX_STEPS);
    listing_prefer_all(&listing, inquiry);
    timeline_report(&(struct timeline_report){&profile, function != NULL,
                                              listing.renderer.format == RENDER_TABLE,
                                              listing.limit},
                    &listing.table);
    return listing_write(&listing, inquiry);
}

const struct question callers_question = {
    "callers", {neighbours_options, listing_options, filter_options}, answer_callers, "json"};
const struct question callees_question = {
    "callees", {neighbours_options, listing_options, filter_options}, answer_callees, "json"};
const struct question lines_question = {
    "lines", {lines_options, listing_options, filter_options}, answer_lines, "json"};
const struct question timeline_question = {
    "timeline", {timeline_options, listing_options, filter_options}, answer_timeline, "json"};
