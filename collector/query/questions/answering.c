#include "collector/query/questions/answering.h"

#include <inttypes.h>
#include <stdarg.h>
#include <strings.h>

#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    DEFAULT_TABLE_ROWS = 30,
    MAX_NOTE_BYTES = 1024,
};

const struct option_spec listing_options[] = {
    {"format", "FORMAT", "table (default), csv or json"},
    {"limit", "N", "the most rows; 0 for all", 'n'},
    {0},
};

struct source *inquiry_source(struct inquiry *inquiry, struct error *err)
{
    return inquiry->source = inquiry->source ?: source_create(&inquiry->address, err);
}

void inquiry_note(struct inquiry *inquiry, const char *format, ...)
{
    char bytes[MAX_NOTE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(bytes, sizeof bytes, format, args);
    va_end(args);
    AUTO_FREE char *text = text_copy_utf8(bytes, strlen(bytes));
    json_array_append_new(json_object_get(inquiry->summary, "notes"), json_string(text));
    if (!inquiry->is_remote)
        log_info("%s", text);
}

static json_t *brief_string(const char *text)
{
    AUTO_FREE char *valid = text ? text_copy_utf8(text, strnlen(text, MAX_NOTE_BYTES)) : NULL;
    return valid ? json_string(valid) : json_null();
}

json_t *profile_summary(const struct profile *profile)
{
    return json_pack("{so sb sI sI sf sI sI so}", "event", brief_string(profile->event), "is_clock",
                     profile_is_clock(profile), "count", (json_int_t)profile->total.count, "weight",
                     (json_int_t)profile->total.weight, "seconds", profile->seconds, "start",
                     (json_int_t)profile->start_time, "end", (json_int_t)profile->end_time,
                     "why_empty", brief_string(profile->why_empty));
}

void inquiry_describe(struct inquiry *inquiry, const char *prefix, const struct profile *profile)
{
    json_object_update_new(inquiry->summary, profile_summary(profile));
    if (profile->why_empty) {
        inquiry_note(inquiry, "%s%s", prefix, profile->why_empty);
        return;
    }
    SCOPED_BUFFER text = {0};
    bool is_clock = profile_is_clock(profile);
    buffer_printf(&text, "%s: %" PRIu64 " samples in %.1f s", profile->event, profile->total.count,
                  profile->seconds);
    if (is_clock)
        buffer_printf(&text, ", %.3f cores", profile_cores(profile, profile->total));
    if (profile->kept.count < profile->total.count)
        buffer_printf(&text, "; the chosen stacks are %.2f%% of that",
                      profile_percent(profile, profile->kept));
    if (profile->kept.count < profile->total.count && is_clock)
        buffer_printf(&text, ", %.3f cores", profile_cores(profile, profile->kept));
    inquiry_note(inquiry, "%s%s", prefix, buffer_string(&text));
}

bool inquiry_load(struct inquiry *inquiry, struct profile_request request, struct profile *profile,
                  struct error *err)
{
    SCOPED(filter) filter = {0};
    if (!filter_add_options(&filter, inquiry->options, err) || !inquiry_source(inquiry, err))
        return false;
    request.filter = &filter;
    log_progress("reading samples");
    if (!source_profile(inquiry->source, &request, profile, err))
        return false;
    inquiry_describe(inquiry, "", profile);
    return true;
}

bool inquiry_choose(const struct inquiry *inquiry, const char *option, const char *const *values,
                    unsigned *index, struct error *err)
{
    const char *text = options_text(inquiry->options, option, values[0]);
    SCOPED_BUFFER list = {0};
    for (*index = 0; values[*index]; ++*index) {
        if (strcasecmp(text, values[*index]) == 0)
            return true;
        buffer_printf(&list, "%s%s",
                      *index == 0          ? ""
                      : values[*index + 1] ? ", "
                                           : " or ",
                      values[*index]);
    }
    error_set(err, ERROR_USAGE, "'%s' is not %s", text, buffer_string(&list));
    return options_blame(inquiry->options, option, err);
}

bool inquiry_order(const struct inquiry *inquiry, enum report_order *order, struct error *err)
{
    return inquiry_choose(inquiry, "sort", (const char *[]){"self", "total", NULL}, order, err);
}

bool listing_init(struct listing *listing, struct inquiry *inquiry, struct error *err)
{
    static const char *const types[] = {[RENDER_TABLE] = "text/plain; charset=utf-8",
                                        [RENDER_CSV] = "text/csv; charset=utf-8",
                                        [RENDER_JSON] = "application/json"};
    const struct options *options = inquiry->options;
    struct renderer *renderer = &listing->renderer;
    renderer->out = inquiry->out;
    renderer->terminal_width = inquiry->terminal_width;
    if (!render_parse_format(options_text(options, "format", "table"), &renderer->format, err))
        return options_blame(options, "format", err);
    inquiry->content_type = types[renderer->format];
    listing->limit = renderer->format == RENDER_TABLE ? DEFAULT_TABLE_ROWS : 0;
    return options_count(options, "limit", 0, SIZE_MAX, &listing->limit, err);
}

void listing_deinit(struct listing *listing)
{
    renderer_deinit(&listing->renderer);
    table_deinit(&listing->table);
}

void listing_prefer_all(struct listing *listing, const struct inquiry *inquiry)
{
    if (!options_text(inquiry->options, "limit", NULL))
        listing->limit = 0;
}

bool listing_write(struct listing *listing, struct inquiry *inquiry)
{
    render_table(&listing->renderer, &listing->table);
    json_object_set_new(inquiry->summary, "omitted_rows",
                        json_integer((json_int_t)listing->table.omitted_rows));
    return true;
}
