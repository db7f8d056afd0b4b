#include "collector/query/explain.h"

#include <inttypes.h>

#include "collector/table/abbreviate.h"
#include "collector/table/moment.h"
#include "shared/base/text.h"

enum {
    LISTED_VALUES = 8,
    LISTED_FUNCTIONS = 3,
    MAX_LISTED_BYTES = 1500, /* A line of the log holds little more. */
};

static char *describe_absent(const struct names *values, const char *what, const char *wanted)
{
    SCOPED_BUFFER list = {0};
    size_t count = 0;
    struct text_guess guess = {.word = wanted};
    ARRAY_EACH (value, values->list) {
        if (**value && ++count <= LISTED_VALUES)
            buffer_printf(&list, "%s%.100s", count > 1 ? ", " : "", *value);
        if (**value && strcmp(what, field_names[FIELD_PID]) != 0)
            text_guess_consider(&guess, *value);
    }
    if (count > LISTED_VALUES && guess.best)
        return string_format("no such %s: '%s'; did you mean '%s'?", what, wanted, guess.best);
    if (count > LISTED_VALUES)
        buffer_printf(&list, " and %zu more", count - LISTED_VALUES);
    return string_format("no such %s: '%s'; the data has %s", what, wanted,
                         count ? buffer_string(&list) : "none");
}

static char *explain_event(const struct names *events, const struct filter *filter)
{
    return names_has(events, filter->event) ? NULL
                                            : describe_absent(events, "event", filter->event);
}

static char *explain_field(const struct names *values, const struct filter *filter,
                           enum field field)
{
    ARRAY_EACH (value, values->list)
        if (filter_accepts(filter, field, *value))
            return NULL;
    AUTO_FREE char *absent =
        describe_absent(values, field_names[field], filter->values[field].items[0]);
    bool may_be_dropped = field == FIELD_PID || field == FIELD_THREAD;
    return string_format("%s%s", absent,
                         may_be_dropped ? " (rolled-up samples have no pid or thread)" : "");
}

static char *explain_labels(const struct names *pairs, const struct filter *filter)
{
    ARRAY_EACH (label, filter->labels) {
        AUTO_FREE char *pair = string_format("%s=%s", label->key, label->value);
        if (*label->value && !names_has(pairs, pair))
            return describe_absent(pairs, "label", pair);
    }
    return NULL;
}

/* Sets why if the filter asks for a value of this kind that the data does not have. */
static bool explain_kind(struct source *source, const struct filter *filter, unsigned kind,
                         char **why, struct error *err)
{
    bool is_asked = kind == VALUES_OF_EVENTS   ? filter->event != NULL
                    : kind == VALUES_OF_LABELS ? filter->labels.count > 0
                                               : filter->values[kind].count > 0;
    SCOPED(names) values = {0};
    if (!is_asked)
        return true;
    if (!source->methods->values(source, kind, &values, err))
        return false;
    *why = kind == VALUES_OF_EVENTS   ? explain_event(&values, filter)
           : kind == VALUES_OF_LABELS ? explain_labels(&values, filter)
                                      : explain_field(&values, filter, kind);
    return true;
}

/* What is left of a name that was copied from a narrow table or from a debugger: no scope, no
 * arguments and no dots. The caller frees it. */
static char *copy_plain_name(const char *wanted)
{
    AUTO_FREE char *copy = string_copy(wanted + strspn(wanted, "."));
    abbreviate_templates(copy);
    char *parameters = strrchr(copy, '(');
    if (parameters && parameters != copy && !strstr(parameters, ")::"))
        *parameters = '\0';
    const char *inner = abbreviate_scopes(copy, 0);
    return string_copy_n(inner, strcspn(inner, "<."));
}

/* Names are listed whole, so that they can be pasted. */
static void list_containing(const struct names *names, const char *part, struct buffer *list)
{
    size_t count = 0;
    ARRAY_EACH (name, names->list)
        if (*part && count < LISTED_FUNCTIONS && strcasestr(*name, part) &&
            list->size + strlen(*name) <= MAX_LISTED_BYTES)
            buffer_printf(list, "%s'%s'", count++ ? " or " : "", *name);
}

/* People often give the short name of a function that has a namespace or a class. */
static char *explain_function(const struct profile *profile, const char *wanted)
{
    SCOPED_BUFFER list = {0};
    AUTO_FREE char *plain = copy_plain_name(wanted);
    list_containing(&profile->names, wanted, &list);
    if (list.size == 0)
        list_containing(&profile->names, plain, &list);
    struct text_guess guess = {.word = wanted};
    ARRAY_EACH (name, profile->names.list)
        text_guess_consider(&guess, *name);
    if (list.size == 0 && guess.best)
        buffer_printf(&list, "'%.200s'", guess.best);
    if (list.size == 0)
        return string_format("no such function in these samples: '%s'; 'farstack top' lists them",
                             wanted);
    return string_format("no such function in these samples: '%s'; did you mean %s?", wanted,
                         buffer_string(&list));
}

static char *explain_stacks(const struct profile_request *request, const struct profile *profile)
{
    if (request->function && !names_has(&profile->names, request->function))
        return explain_function(profile, request->function);
    const struct filter *filter = request->filter;
    return string_format("none of the %" PRIu64 " %s samples has a stack%s that passes %s",
                         profile->total.count, profile->event,
                         request->function ? " with that function" : "",
                         !filter->ignore.count  ? "--focus"
                         : !filter->focus.count ? "--ignore"
                                                : "--focus and --ignore");
}

char *explain_empty(struct source *source, const struct profile_request *request,
                    const struct profile *profile, struct error *err)
{
    if (profile->total.count > 0)
        return explain_stacks(request, profile);
    int64_t start, end;
    if (!source->methods->span(source, &start, &end, err))
        return NULL;
    if (start == end)
        return string_copy("no samples are stored yet; record some, or see `farstack status`");
    const struct filter *filter = request->filter;
    char *why = NULL;
    for (unsigned kind = 0; !why && kind < VALUES_KIND_COUNT; kind++)
        if (!explain_kind(source, filter, kind, &why, err))
            return NULL;
    if (why)
        return why;
    if (!filter_narrows_time(filter))
        return string_copy("no samples pass all the filters together; drop one of them");
    return string_format("no %ssamples in that range of time; there is data only from %s to %s",
                         filter_accepts_interval(filter, start, end - start) ? "such " : "",
                         MOMENT_TEXT(start), MOMENT_TEXT(end));
}
