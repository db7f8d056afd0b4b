#include "collector/query/context.h"

#include <inttypes.h>
#include <stdarg.h>

#include "shared/base/log.h"
#include "shared/base/text.h"

/* The summary travels in an HTTP header, so each text in it is cut to this length. */
enum {
    MAX_SUMMARY_TEXT_BYTES = 1024
};

void report_context_deinit(struct report_context *context)
{
    source_destroy(context->source);
    free(context->function);
    table_deinit(&context->table);
    renderer_deinit(&context->renderer);
}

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

json_t *report_summarize_profile(const struct profile *profile)
{
    return json_pack("{so sb sI sI sf sI sI so}", "event", summary_text(profile->event), "is_clock",
                     profile_is_clock(profile), "count", (json_int_t)profile->total.count, "weight",
                     (json_int_t)profile->total.weight, "seconds", profile->seconds, "start",
                     (json_int_t)profile->start_time, "end", (json_int_t)profile->end_time,
                     "why_empty", summary_text(profile->why_empty));
}

/* Adds one note that starts with the prefix, and says what the profile holds or why it is empty. */
static void note_profile(struct report_context *context, const char *prefix,
                         const struct profile *profile)
{
    if (profile->why_empty) {
        report_note(context, "%s%s", prefix, profile->why_empty);
        return;
    }
    SCOPED_BUFFER text = {0};
    bool is_clock = profile_is_clock(profile);
    buffer_printf(&text, "%s: %" PRIu64 " samples in %.1f s", profile->event, profile->total.count,
                  profile->seconds);
    if (is_clock)
        buffer_printf(&text, ", %.3f cores", profile_cores(profile, profile->total));
    if (profile->kept.count < profile->total.count) {
        buffer_printf(&text, "; the chosen stacks are %.2f%% of that",
                      profile_percent(profile, profile->kept));
        if (is_clock)
            buffer_printf(&text, ", %.3f cores", profile_cores(profile, profile->kept));
    }
    report_note(context, "%s%s", prefix, buffer_string(&text));
}

static bool load(struct report_context *context, const struct profile_request *shape,
                 const char *prefix, struct profile *profile, struct error *err)
{
    log_progress("reading samples");
    if (!source_profile(context->source, shape, profile, err))
        return false;
    json_object_update_new(context->output->summary, report_summarize_profile(profile));
    note_profile(context, prefix, profile);
    if (profile->has_unsure_seconds)
        report_note(context,
                    "%sit lies within one or two buckets that it shares with other samples; if it "
                    "ran for only a part of them, its cores are too low, so go by share",
                    prefix);
    return true;
}

bool report_load(struct report_context *context, struct profile_request shape,
                 struct profile *profile, struct error *err)
{
    shape.filter = &context->request->filter;
    return load(context, &shape, "", profile, err);
}

bool report_load_comparison(struct report_context *context, struct profile *base,
                            struct profile *to, struct error *err)
{
    /* These are shallow copies, in which only the event changes. */
    struct filter base_filter = context->request->base, to_filter = context->request->filter;
    if (!base_filter.event)
        base_filter.event = to_filter.event;
    struct profile_request shape = {.filter = &base_filter, .trims_seconds = true};
    if (!load(context, &shape, "base: ", base, err))
        return false;
    if (base_filter.event || base->total.count > 0)
        to_filter.event = base->event;
    shape.filter = &to_filter;
    if (!load(context, &shape, "to: ", to, err))
        return false;

    /* If --focus matches stacks in only one of the profiles, that is a finding and not an empty
     * result. For an empty result, one of the first two notes becomes the reason. */
    json_t *summary = context->output->summary;
    bool has_both = base->total.count > 0 && to->total.count > 0;
    bool is_empty = !has_both || (base->why_empty && to->why_empty);
    json_t *reason = json_array_get(json_object_get(summary, "notes"), base->total.count > 0);
    json_object_set(summary, "why_empty", is_empty ? reason : json_null());
    return true;
}
