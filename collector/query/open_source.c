/* Most of this file explains why a profile is empty. The usual cause is a misspelt host, label or
 * function, so the explanation names the value that matches nothing and suggests stored values. The
 * explain_ functions return text that the caller frees. */
#include "collector/query/open_source.h"

#include <inttypes.h>

#include "collector/clickhouse/source.h"
#include "collector/store/source.h"
#include "collector/table/short_name.h"
#include "collector/table/timestamp.h"
#include "shared/base/text.h"

enum {
    MAX_LISTED_VALUES = 8,
    MAX_LISTED_FUNCTIONS = 3,
    MAX_LISTED_BYTES = 1500, /* A log line cannot be much longer than this. */
};

/* Says that `wanted` is not among the values in the filter's range. It lists the values if there
 * are few, and otherwise suggests the closest one. */
static char *describe_absent(const struct names *values, const struct filter *filter,
                             const char *what, const char *wanted)
{
    SCOPED_BUFFER list = {0};
    size_t count = 0;
    struct text_guess guess = {.word = wanted};
    ARRAY_EACH (value, values->list) {
        if (**value && ++count <= MAX_LISTED_VALUES)
            buffer_printf(&list, "%s%.100s", count > 1 ? ", " : "", *value);
        if (**value && strcmp(what, field_names[FIELD_PID]) != 0)
            text_guess_consider(&guess, *value);
    }
    bool has_range = filter_narrows_time(filter);
    const char *where = has_range ? " in that range of time" : "";
    if (count > MAX_LISTED_VALUES && guess.best)
        return string_format("no such %s: '%s'%s; did you mean '%s'?", what, wanted, where,
                             guess.best);
    if (count > MAX_LISTED_VALUES)
        buffer_printf(&list, " and %zu more", count - MAX_LISTED_VALUES);
    return string_format("no such %s: '%s'%s; %s has %s", what, wanted, where,
                         has_range ? "it" : "the data", count ? buffer_string(&list) : "none");
}

static char *explain_field(const struct names *values, const struct filter *filter,
                           enum field field)
{
    ARRAY_EACH (value, values->list)
        if (filter_accepts(filter, field, *value))
            return NULL;
    AUTO_FREE char *absent =
        describe_absent(values, filter, field_names[field], filter->values[field].items[0]);
    bool may_be_dropped = field == FIELD_PID || field == FIELD_THREAD;
    return string_format("%s%s", absent,
                         may_be_dropped ? " (rolled-up samples have no pid or thread)" : "");
}

static char *explain_labels(const struct names *pairs, const struct filter *filter)
{
    ARRAY_EACH (label, filter->labels) {
        AUTO_FREE char *pair = string_format("%s=%s", label->key, label->value);
        if (*label->value && !names_has(pairs, pair))
            return describe_absent(pairs, filter, "label", pair);
    }
    return NULL;
}

/* Sets *why if the filter asks for a host, label, event or other value that no sample in its range
 * has. `kind` says which to check, and is an enum field, VALUES_OF_EVENTS or VALUES_OF_LABELS. */
static bool explain_kind(struct source *source, const struct filter *filter, unsigned kind,
                         char **why, struct error *err)
{
    bool is_field = kind < FIELD_COUNT && filter->values[kind].count > 0;
    bool is_label = kind == VALUES_OF_LABELS && filter->labels.count > 0;
    bool is_event = kind == VALUES_OF_EVENTS && filter->event;
    SCOPED(names) values = {0};
    if ((is_field || is_label || is_event) &&
        !source->methods->values(source, kind, filter, &values, err))
        return false;
    if (is_field)
        *why = explain_field(&values, filter, kind);
    else if (is_label)
        *why = explain_labels(&values, filter);
    else if (is_event && !names_has(&values, filter->event))
        *why = describe_absent(&values, filter, "event", filter->event);
    return true;
}

/* Returns a copy of a function's name without its scopes, template arguments, parameters and
 * ellipses. The user may have copied the name from a narrow table or from a debugger. */
static char *copy_plain_name(const char *wanted)
{
    AUTO_FREE char *copy = string_copy(wanted + strspn(wanted, "."));
    short_name_empty_templates(copy);
    char *parameters = strrchr(copy, '(');
    if (parameters && parameters != copy && !strstr(parameters, ")::"))
        *parameters = '\0';
    const char *inner = short_name_method(copy);
    return string_copy_n(inner, strcspn(inner, "<."));
}

/* Appends the first few names that contain `part`. They are never shortened, so that the user can
 * paste them into the next command. */
static void list_containing(const struct names *names, const char *part, struct buffer *list)
{
    size_t count = 0;
    ARRAY_EACH (name, names->list)
        if (*part && count < MAX_LISTED_FUNCTIONS && strcasestr(*name, part) &&
            list->size + strlen(*name) <= MAX_LISTED_BYTES)
            buffer_printf(list, "%s'%s'", count++ ? " or " : "", *name);
}

/* Users often leave out a namespace or a class, so this suggests names that contain `wanted`. */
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

static int compare_texts(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* Returns NULL unless --in or --frames may be why no stack shows a function that was sampled. */
static char *explain_unseen(const struct profile_request *request, const struct profile *profile)
{
    SCOPED(names) places = {0};
    bool is_native = false, is_runtime = false;
    for (uint32_t i = 0; i < profile->functions.count; i++) {
        const struct profile_function *function = &profile->functions.items[i];
        if (strcmp(profile_function_name(profile, i), request->function) == 0)
            names_intern(&places, profile_function_place(profile, i));
        is_native |= function->is_requested && function->language == LANGUAGE_NONE;
        is_runtime |= function->is_requested && function->language != LANGUAGE_NONE;
    }
    if (!is_native && !is_runtime) {
        SCOPED_BUFFER list = {0};
        ARRAY_SORT(places.list, compare_texts);
        for (size_t i = 0; i < MIN(places.list.count, MAX_LISTED_FUNCTIONS); i++)
            buffer_printf(&list, "%s'%.300s'", i ? " or " : "", places.list.items[i]);
        return string_format("no such function in '%s'; did you mean --in %s?", request->place,
                             buffer_string(&list));
    }
    const struct filter *filter = request->filter;
    if (filter->frames == SHOW_NATIVE_FRAMES && !is_native)
        return string_copy("--frames native hides that function, because it belongs to a runtime");
    if (filter->focus.count == 0 && filter->ignore.count == 0)
        return string_copy("--frames runtime hides that native function; to see the runtime's "
                           "functions that lead to it, give it to 'farstack top' as --focus");
    return NULL;
}

static char *explain_stacks(const struct profile_request *request, const struct profile *profile)
{
    if (request->function && !names_has(&profile->names, request->function))
        return explain_function(profile, request->function);
    char *why = request->function ? explain_unseen(request, profile) : NULL;
    if (why)
        return why;
    const struct filter *filter = request->filter;
    const char *patterns = "--focus";
    if (filter->ignore.count > 0)
        patterns = filter->focus.count > 0 ? "--focus and --ignore" : "--ignore";
    return string_format("none of the %" PRIu64 " %s samples has a stack%s that passes %s",
                         profile->total.count, profile->event,
                         request->function ? " with that function" : "", patterns);
}

/* Returns one sentence that says why the profile has no samples, or NULL if the source fails. */
static char *explain_empty(struct source *source, const struct profile_request *request,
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
    /* In a range without any data every value is absent, and it is the range that is wrong. */
    SCOPED(names) events = {0};
    if (!source->methods->values(source, VALUES_OF_EVENTS, filter, &events, err))
        return NULL;
    for (unsigned kind = 0; events.list.count > 0 && !why && kind < VALUES_KIND_COUNT; kind++)
        if (!explain_kind(source, filter, kind, &why, err))
            return NULL;
    if (why)
        return why;
    if (!filter_narrows_time(filter))
        return string_copy("no samples pass all the filters together; drop one of them");
    return string_format("no %ssamples in that range of time; there is data only from %s to %s",
                         filter_accepts_interval(filter, start, end - start) ? "such " : "",
                         TIMESTAMP_TEXT(start), TIMESTAMP_TEXT(end));
}

struct source *source_create(const struct source_address *address, struct error *err)
{
    return address->clickhouse.url ? clickhouse_source_create(&address->clickhouse, err)
                                   : store_source_create(address->data_dir, err);
}

static bool load_event(struct source *source, const struct profile_request *request,
                       const char *event, struct profile *profile, struct error *err)
{
    profile_reset(profile, event);
    if (!source->methods->load(source, request, profile, err) ||
        !filter_check_matches(request->filter, err))
        return false;
    ARRAY_EACH (group, profile->groups) {
        cost_add(&profile->total, group->whole);
        cost_add(&profile->kept, group->kept);
    }
    return true;
}

/* Loads the event that has the most samples under the filter. If none has any, it loads nothing. */
static bool load_most_sampled_event(struct source *source, const struct profile_request *request,
                                    struct profile *profile, struct error *err)
{
    SCOPED(names) events = {0};
    if (!source->methods->values(source, VALUES_OF_EVENTS, request->filter, &events, err))
        return false;
    struct filter any_stack = *request->filter;
    any_stack.focus.count = any_stack.ignore.count = 0;
    struct profile_request sums_request = {.filter = &any_stack, .detail = PROFILE_SUMS};
    const char *busiest = NULL;
    uint64_t most = 0;
    ARRAY_EACH (event, events.list) {
        SCOPED(profile) sums = {0};
        if (!load_event(source, &sums_request, *event, &sums, err))
            return false;
        if (sums.total.count > most) {
            busiest = *event;
            most = sums.total.count;
        }
    }
    return !busiest || load_event(source, request, busiest, profile, err);
}

/* A label can lack samples because another agent's stand for them. Its hosts are then not selected,
 * so this looks at all hosts. */
static bool count_surplus_samples(struct source *source, const struct profile_request *request,
                                  struct profile *profile, struct error *err)
{
    struct filter any_label = *request->filter;
    any_label.labels.count = any_label.focus.count = any_label.ignore.count = 0;
    struct profile_request sums_request = {.filter = &any_label, .detail = PROFILE_SUMS};
    SCOPED(profile) sums = {0};
    bool ok = load_event(source, &sums_request, profile->event, &sums, err);
    profile->surplus_samples = sums.surplus_samples;
    return ok;
}

/* Sets why_empty if the only samples that the filter selects are newer than its snapshot. */
static bool explain_snapshot(struct source *source, const struct profile_request *request,
                             struct profile *profile, struct error *err)
{
    struct filter current = *request->filter;
    current.snapshot = NULL;
    current.focus.count = current.ignore.count = 0;
    SCOPED(profile) sums = {0};
    if (!load_event(source, &(struct profile_request){&current, PROFILE_SUMS}, profile->event,
                    &sums, err))
        return false;
    if (sums.total.count > 0)
        profile->why_empty = string_copy("the only such samples are newer than this snapshot; "
                                         "refresh in a few seconds, or in two "
                                         "minutes if an agent has fallen silent");
    return true;
}

bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err)
{
    const char *event = request->filter->event;
    if (!load_event(source, request, event ?: DEFAULT_EVENT, profile, err))
        return false;
    if (!event && profile->total.count == 0 &&
        !load_most_sampled_event(source, request, profile, err))
        return false;
    bool has_snapshot = filter_fixes_samples(request->filter);
    if (has_snapshot && request->filter->snapshot->is_checked &&
        !source->methods->check_snapshot(source, request->filter, err))
        return false;
    if (has_snapshot && profile->total.count == 0 &&
        !explain_snapshot(source, request, profile, err))
        return false;
    if (profile->kept.count > 0 || profile->why_empty)
        return true;
    if (profile->total.count == 0 && request->filter->labels.count > 0 &&
        !count_surplus_samples(source, request, profile, err))
        return false;
    profile->why_empty = explain_empty(source, request, profile, err);
    return profile->why_empty != NULL;
}
