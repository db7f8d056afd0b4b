#include "collector/query/reports/context.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>

#include "collector/profile/uncertainty.h"
#include "collector/query/exports.h"
#include "collector/query/reports/lists.h"
#include "collector/query/reports/side_hosts.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

/* The summary travels in an HTTP header, so each text in it is cut to this length. */
#define MAX_SUMMARY_TEXT_BYTES 1024
#define MAX_NOTED_PLACES 3

void report_note(struct report_context *context, const char *format, ...)
{
    char bytes[MAX_SUMMARY_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(bytes, sizeof bytes, format, args);
    va_end(args);
    AUTO_FREE char *text = text_copy_utf8(bytes, strlen(bytes));
    json_array_append_new(json_object_get(context->output->summary, "notes"), json_string(text));
    if (context->output->logs_notes)
        log_info("%s", text);
}

static json_t *summary_text(const char *text)
{
    if (!text)
        return json_null();
    AUTO_FREE char *valid = text_copy_utf8(text, strnlen(text, MAX_SUMMARY_TEXT_BYTES));
    return json_string(valid);
}

/* Adds the member `languages` to a summary, unless the stacks have none. */
static void summarize_languages(json_t *summary, unsigned languages)
{
    json_auto_t *names = json_array();
    for (enum language language = 0; language < LANGUAGE_COUNT; language++)
        if (languages & 1u << language)
            json_array_append_new(names, json_string(language_name(language)));
    if (languages)
        json_object_set(summary, "languages", names);
}

json_t *report_summarize_profile(const struct profile *profile)
{
    json_t *summary =
        json_pack("{so sb sI sI sf sI sI so}", "event", summary_text(profile->event), "is_clock",
                  profile_is_clock(profile), "count", (json_int_t)profile->total.count, "weight",
                  (json_int_t)profile->total.weight, "seconds", profile->seconds, "start",
                  (json_int_t)profile->start_time, "end", (json_int_t)profile->end_time,
                  "why_empty", summary_text(profile->why_empty));
    json_object_update_new(summary,
                           json_pack("{ss? sb}", "rate_unit", event_rate_unit(profile->event),
                                     "is_wait", event_type_of(profile->event ?: "").is_wait));
    if (profile->is_thinned)
        json_object_update_new(summary, json_pack("{sb sf}", "is_thinned", true, "percent_error",
                                                  uncertainty_largest_percent(profile)));
    summarize_languages(summary, profile->languages);
    return summary;
}

/* Returns a new JSON string that gives the profile's size. */
static json_t *describe_size(const struct profile *profile)
{
    SCOPED_BUFFER text = {0};
    const char *unit = event_rate_unit(profile->event);
    buffer_printf(&text, "%s: %" PRIu64 " samples in %.1f s", profile->event, profile->total.count,
                  profile->seconds);
    if (unit)
        buffer_printf(&text, ", %.3f %s", profile_cores(profile, profile->total), unit);
    if (profile->kept.count < profile->total.count) {
        buffer_printf(&text, "; the chosen stacks are %.2f%% of that",
                      profile_percent(profile, profile->kept));
        if (unit)
            buffer_printf(&text, ", %.3f %s", profile_cores(profile, profile->kept), unit);
    }
    return summary_text(buffer_string(&text));
}

static json_t *describe_thinning(const struct profile *profile)
{
    double percent = uncertainty_largest_percent(profile);
    if (percent == 0)
        return json_string("some of these samples are thinned, but these figures are exact");
    return json_sprintf("some of these samples are thinned, so figures are estimates; their error "
                        "is at most %.2f%% of the total, with 95%% confidence",
                        ceil(percent * 100) / 100);
}

json_t *report_describe_profile(const struct profile *profile)
{
    json_t *notes = json_array();
    json_array_append_new(notes, profile->why_empty ? summary_text(profile->why_empty)
                                                    : describe_size(profile));
    if (profile->is_thinned && !profile->why_empty)
        json_array_append_new(notes, describe_thinning(profile));
    else if (profile->is_thinned)
        json_array_append_new(
            notes, json_string(
                       "some of the samples searched are thinned, and thinning drops rare stacks"));
    return notes;
}

static bool load(struct report_context *context, const struct profile_request *shape,
                 const char *prefix, struct profile *profile, struct error *err)
{
    log_progress("reading samples");
    if (!source_profile(context->source, shape, profile, err))
        return false;
    json_object_update_new(context->output->summary, report_summarize_profile(profile));
    json_auto_t *notes = report_describe_profile(profile);
    for (size_t i = 0; i < json_array_size(notes); i++)
        report_note(context, "%s%s", prefix, json_string_value(json_array_get(notes, i)));
    if (profile->surplus_samples > 0)
        report_note(context,
                    "%ssome processes were sampled by several agents at once; their time counts "
                    "once, under one agent's labels, and %" PRIu64 " surplus samples are left out",
                    prefix, profile->surplus_samples);
    if (profile->has_imported_overlap)
        report_note(context,
                    "%san imported recording covers a time that an agent sampled too, so a process "
                    "that is in both counts twice; tell them apart with --label",
                    prefix);
    if (profile->has_unsure_seconds)
        report_note(context,
                    "%sit lies within one or two buckets that it shares with other samples; if it "
                    "ran for only a part of them, its %s are too low, so go by share",
                    prefix, event_rate_unit(profile->event) ?: "rates");
    return true;
}

/* Tells a person if the function's name stands for several functions. */
static void note_namesakes(struct report_context *context, enum shown_frames frames)
{
    const struct profile *profile = &context->profile;
    SCOPED(names) places = {0};
    for (uint32_t i = 0; i < profile->functions.count; i++) {
        const struct profile_function *function = &profile->functions.items[i];
        if (!function->is_requested || (function->language && frames == SHOW_NATIVE_FRAMES))
            continue;
        names_intern(&places, profile_function_place(profile, i));
    }
    if (places.list.count < 2)
        return;
    SCOPED_BUFFER list = {0};
    lists_append_text(&list, &places, MAX_NOTED_PLACES);
    report_note(context, "this adds up the functions of that name in %.900s; --in chooses one",
                buffer_string(&list));
}

struct profile *report_load_frames(struct report_context *context, struct profile_request shape,
                                   enum shown_frames frames, struct error *err)
{
    struct filter filter = context->request->filter; /* The copy shares the request's memory. */
    filter.frames = frames;
    shape.filter = &filter;
    shape.function = context->function;
    shape.place = context->place;
    if (!load(context, &shape, "", &context->profile, err))
        return NULL;
    if (shape.function && !context->profile.why_empty && context->request->format == RENDER_TABLE)
        note_namesakes(context, frames);
    return &context->profile;
}

struct profile *report_load(struct report_context *context, struct profile_request shape,
                            struct error *err)
{
    return report_load_frames(context, shape, context->request->filter.frames, err);
}

bool report_load_comparison(struct report_context *context, struct error *err)
{
    struct profile *base = &context->base, *to = &context->profile;
    /* These copies share the request's memory, which is safe because only `event` is changed. */
    struct filter base_filter = context->request->base, to_filter = context->request->filter;
    if (!base_filter.event)
        base_filter.event = to_filter.event;
    struct profile_request shape = {.filter = &base_filter, .trims_seconds = true};
    if (!load(context, &shape, "base: ", base, err))
        return false;
    if (base_filter.event || base->total.count > 0)
        to_filter.event = base->event;
    json_t *summary = context->output->summary, *notes = json_object_get(summary, "notes");
    size_t reason = base->total.count > 0 ? json_array_size(notes) : 0;
    shape.filter = &to_filter;
    if (!load(context, &shape, "to: ", to, err))
        return false;

    summarize_languages(summary, base->languages | to->languages);
    if (base->is_thinned && to->is_thinned)
        json_object_set_new(
            summary, "percent_error",
            json_real(fmax(uncertainty_largest_percent(base), uncertainty_largest_percent(to))));

    /* If --focus matches stacks in only one of the profiles, that is a finding and not an empty
     * result. For an empty result, why_empty repeats the note that explains the empty profile. */
    bool has_both = base->total.count > 0 && to->total.count > 0;
    bool is_empty = !has_both || (base->why_empty && to->why_empty);
    json_object_set(summary, "why_empty", is_empty ? json_array_get(notes, reason) : json_null());
    return !has_both ||
           (side_hosts_load(context, "base", &base_filter, base, &context->base_hosts, err) &&
            side_hosts_load(context, "to", &to_filter, to, &context->to_hosts, err));
}

void report_request_deinit(struct report_request *request)
{
    filter_deinit(&request->filter);
    filter_deinit(&request->base);
    ARRAY_FREE(request->zoom);
}

void report_output_deinit(struct report_output *output)
{
    json_decref(output->summary);
}

static void report_context_deinit(struct report_context *context)
{
    source_destroy(context->source);
    free(context->function);
    free(context->place);
    profile_deinit(&context->profile);
    profile_deinit(&context->base);
    table_deinit(&context->table);
    renderer_deinit(&context->renderer);
}

static const char *content_type_of(const struct report_request *request)
{
    static const char *const types[] = {[RENDER_TABLE] = "text/plain; charset=utf-8",
                                        [RENDER_CSV] = "text/csv; charset=utf-8",
                                        [RENDER_JSON] = "application/json"};
    if (request->report->result == RESULT_EXPORT)
        return export_format_of(request)->content_type;
    return types[report_writes_tables(request->report) ? request->format : RENDER_JSON];
}

bool report_run(const struct report_request *request, const struct source_address *address,
                struct report_output *output, struct error *err)
{
    const struct export_format *export_format = export_format_of(request);
    if (export_format->is_binary && output->terminal_width)
        return error_set(err, ERROR_USAGE, "%s is not text; name a file with -o, or use a pipe",
                         export_format->name);
    output->content_type = content_type_of(request);
    output->summary = json_pack("{s[]}", "notes");

    SCOPED(report_context) context = {.request = request, .address = address, .output = output};
    context.renderer =
        (struct renderer){output->out, request->format, output->terminal_width, request->shape};
    if (request->function)
        context.function = text_copy_utf8(request->function, strlen(request->function));
    if (request->place)
        context.place = text_copy_utf8(request->place, strlen(request->place));
    if (!request->report->needs_no_source) {
        context.source = source_create(address, err);
        if (!context.source)
            return false;
    }
    if (!request->report->handler(&context, err))
        return false;
    if (context.table.columns.count > 0) {
        render_table(&context.renderer, &context.table);
        json_object_set_new(output->summary, "omitted_rows",
                            json_integer((json_int_t)context.table.omitted_rows));
    }
    render_finish(&context.renderer);
    if (context.renderer.has_merged_columns)
        report_note(&context, "some columns share a name, and a JSON parser keeps only the last "
                              "of them; --shape table keeps them apart");
    return true;
}
