#include "collector/query/export/selection.h"

#include <ctype.h>

#include "collector/table/timestamp.h"
#include "shared/base/text.h"

static bool needs_quotes(const char *value)
{
    for (const char *at = value; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("_-+=:,./@", *at))
            return true;
    return !*value;
}

static void append_option(struct buffer *out, const char *name, const char *value)
{
    const char *quote = needs_quotes(value) ? "'" : "";
    buffer_printf(out, "%s--%s %s", out->size ? " " : "", name, quote);
    for (const char *at = value; *at; at++) {
        if (*at == '\'')
            buffer_append_string(out, "'\\''");
        else
            buffer_append_byte(out, (uint8_t)*at);
    }
    buffer_append_string(out, quote);
}

char *selection_describe(const struct filter *filter, const struct profile *profile)
{
    SCOPED_BUFFER text = {0};
    if (profile->event)
        append_option(&text, "event", profile->event);
    for (enum field field = 0; field < FIELD_COUNT; field++)
        ARRAY_EACH (value, filter->values[field])
            append_option(&text, field_names[field], *value);
    ARRAY_EACH (label, filter->labels) {
        AUTO_FREE char *pair = string_format("%s=%s", label->key, label->value);
        append_option(&text, "label", pair);
    }
    ARRAY_EACH (pattern, filter->focus)
        append_option(&text, "focus", pattern_text(*pattern));
    ARRAY_EACH (pattern, filter->ignore)
        append_option(&text, "ignore", pattern_text(*pattern));
    if (filter->frames != SHOW_ALL_FRAMES)
        append_option(&text, "frames", shown_frames_names[filter->frames]);
    if (filter->has_since)
        append_option(&text, "since", TIMESTAMP_TEXT(filter->since));
    if (filter->has_until)
        append_option(&text, "until", TIMESTAMP_TEXT(filter->until));

    struct buffer printable = {0};
    text_append_printable(&printable, buffer_string(&text));
    return buffer_take_string(&printable);
}
