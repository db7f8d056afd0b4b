#include "collector/profile/filter.h"

#include <inttypes.h>
#include <jansson.h>
#include <strings.h>

#include "collector/table/timestamp.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

enum {
    MATCHES_FOCUS = 1,
    MATCHES_IGNORE = 2,
    SHORT_CONTAINER_ID_LENGTH = 12, /* The length of the ids that `docker ps` prints. */
};

const char *const field_names[FIELD_COUNT] = {"host",   "service", "container", "comm",
                                              "thread", "pid",     "state"};

const char *const shown_frames_names[SHOWN_FRAMES_COUNT] = {"all", "runtime", "native"};

const struct option_spec filter_options[] = {
    {"event", "EVENT", "the event to show (default: cpu-clock, else the most sampled)", 'e'},
    {"host", "NAME", "only this host", .repeats = true},
    {"service", "NAME", "only this systemd unit or workload", .repeats = true},
    {"container", "ID", "only this container", .repeats = true},
    {"comm", "NAME", "only processes of this name", .repeats = true},
    {"thread", "NAME", "only threads of this name", .repeats = true},
    {"pid", "PID[,PID...]", "only these processes", 'p', true},
    {"state", "STATE", "only offcpu samples in this state", .repeats = true},
    {"label", "KEY=VALUE", "only samples with this label", .repeats = true},
    {"focus", "REGEX", "only stacks with a function that matches", .repeats = true},
    {"ignore", "REGEX", "no stacks with a function that matches", .repeats = true},
    {"frames", "KIND",
     "show all frames (default), or only runtime (such as Python) or native ones"},
    {"since", "TIME", "from an age (15m), Unix seconds or an ISO 8601 time"},
    {"until", "TIME", "up to such a time"},
    {"snapshot", "SNAPSHOT"},
    {0},
};

enum field field_by_name(const char *name)
{
    enum field field = 0;
    while (field < FIELD_COUNT && strcmp(field_names[field], name) != 0)
        field++;
    return field;
}

/* Copies a filter's value, escaping bytes that are not UTF-8 just as they are in stored text. */
static char *copy_escaped(const char *text)
{
    return text_copy_utf8(text, strlen(text));
}

static bool add_pids(struct filter *filter, const char *list, struct error *err)
{
    AUTO_FREE char *copy = string_copy(list);
    for (char *rest = copy; rest;) {
        uint64_t pid;
        if (!units_parse_count(text_trim(strsep(&rest, ",")), 0, UINT32_MAX, &pid, err))
            return false;
        ARRAY_PUSH(filter->values[FIELD_PID], string_format("%" PRIu64, pid));
    }
    return true;
}

static bool add_label(struct filter *filter, const char *text, struct error *err)
{
    const char *equals = strchr(text, '=');
    if (!equals || equals == text)
        return error_set(err, ERROR_USAGE, "'%s' is not KEY=VALUE, such as region=eu", text);
    char *key = text_copy_utf8(text, (size_t)(equals - text));
    ARRAY_PUSH(filter->labels, (struct filter_label){key, copy_escaped(equals + 1)});
    return true;
}

static bool add_pattern(struct filter *filter, bool is_focus, const char *text, struct error *err)
{
    struct pattern *pattern = pattern_create(text, err);
    if (!pattern)
        return false;
    if (is_focus)
        ARRAY_PUSH(filter->focus, pattern);
    else
        ARRAY_PUSH(filter->ignore, pattern);
    return true;
}

static bool add_bound(struct filter *filter, bool is_since, const char *text, int64_t now,
                      struct error *err)
{
    if (!timestamp_parse(text, now, is_since ? &filter->since : &filter->until, err))
        return false;
    filter->has_since |= is_since;
    filter->has_until |= !is_since;
    if (filter->has_since && filter->has_until && filter->since > filter->until)
        return error_set(err, ERROR_USAGE, "the range ends (%s) before it starts (%s); swap them",
                         TIMESTAMP_TEXT(filter->until), TIMESTAMP_TEXT(filter->since));
    return true;
}

static bool set_frames(struct filter *filter, const char *text, struct error *err)
{
    for (filter->frames = 0; filter->frames < SHOWN_FRAMES_COUNT; filter->frames++)
        if (strcasecmp(text, shown_frames_names[filter->frames]) == 0)
            return true;
    return error_set(err, ERROR_USAGE, "'%s' is not all, runtime or native", text);
}

bool filter_add(struct filter *filter, const char *name, const char *value, int64_t now,
                struct error *err)
{
    if (strcmp(name, "since") == 0 || strcmp(name, "until") == 0)
        return add_bound(filter, strcmp(name, "since") == 0, value, now, err);
    if (strcmp(name, "focus") == 0 || strcmp(name, "ignore") == 0)
        return add_pattern(filter, strcmp(name, "focus") == 0, value, err);
    if (strcmp(name, "frames") == 0)
        return set_frames(filter, value, err);
    if (strcmp(name, "label") == 0)
        return add_label(filter, value, err);
    if (strcmp(name, "event") == 0) {
        if (filter->event && strcmp(filter->event, value) != 0)
            return error_set(err, ERROR_USAGE, "events are never summed; ask for one at a time");
        string_replace(&filter->event, value);
        return true;
    }
    enum field field = field_by_name(name);
    if (field == FIELD_COUNT)
        return error_set(err, ERROR_USAGE, "there is no filter '%s'", name);
    if (field == FIELD_PID)
        return add_pids(filter, value, err);
    ARRAY_PUSH(filter->values[field], copy_escaped(value));
    return true;
}

bool filter_add_options(struct filter *filter, const struct options *options, struct error *err)
{
    const char *snapshot = options_text(options, "snapshot", NULL);
    if (snapshot) {
        filter->snapshot = NEW(struct snapshot);
        if (!snapshot_parse(snapshot, filter->snapshot, err))
            return options_blame(options, "snapshot", err);
    }
    int64_t now = snapshot ? filter->snapshot->time : clock_wall_s();
    for (const struct option_spec *spec = filter_options; spec->name; spec++) {
        if (strcmp(spec->name, "snapshot") == 0)
            continue;
        const struct option_value *value = options_next(options, spec->name, NULL);
        for (; value; value = options_next(options, spec->name, value))
            if (!filter_add(filter, spec->name, value->text, now, err))
                return error_wrap(err, "%s", value->origin);
    }
    return true;
}

void filter_deinit(struct filter *filter)
{
    free(filter->event);
    free(filter->snapshot);
    for (size_t field = 0; field < FIELD_COUNT; field++) {
        ARRAY_EACH (value, filter->values[field])
            free(*value);
        ARRAY_FREE(filter->values[field]);
    }
    ARRAY_EACH (label, filter->labels) {
        free(label->key);
        free(label->value);
    }
    ARRAY_EACH (pattern, filter->focus)
        pattern_destroy(*pattern);
    ARRAY_EACH (pattern, filter->ignore)
        pattern_destroy(*pattern);
    ARRAY_FREE(filter->labels);
    ARRAY_FREE(filter->focus);
    ARRAY_FREE(filter->ignore);
}

bool filter_narrows_series(const struct filter *filter)
{
    for (size_t field = 0; field < FIELD_COUNT; field++)
        if (filter->values[field].count > 0)
            return true;
    return filter->labels.count > 0;
}

bool filter_splits_strata(const struct filter *filter)
{
    for (enum field field = 0; field < FIELD_COUNT; field++)
        if (field_splits_strata(field) && filter->values[field].count > 0)
            return true;
    return false;
}

bool filter_narrows_time(const struct filter *filter)
{
    return filter->has_since || filter->has_until;
}

bool filter_is_prefix(enum field field, const char *wanted)
{
    return field == FIELD_CONTAINER && strlen(wanted) >= SHORT_CONTAINER_ID_LENGTH;
}

bool filter_accepts(const struct filter *filter, enum field field, const char *value)
{
    ARRAY_EACH (wanted, filter->values[field]) {
        bool is_prefix = filter_is_prefix(field, *wanted);
        if (is_prefix ? text_starts_with(value, *wanted) : strcmp(value, *wanted) == 0)
            return true;
    }
    return filter->values[field].count == 0;
}

/* Returns whether the label `key` has a value that the filter wants. A missing label counts as
 * "". */
static bool accepts_label(const struct filter *filter, const char *key, const json_t *labels)
{
    const char *value = json_string_value(json_object_get(labels, key)) ?: "";
    ARRAY_EACH (label, filter->labels)
        if (strcmp(label->key, key) == 0 && strcmp(label->value, value) == 0)
            return true;
    return false;
}

bool filter_accepts_labels(const struct filter *filter, const char *labels_json)
{
    if (filter->labels.count == 0)
        return true;
    json_auto_t *labels = json_loads(labels_json, 0, NULL);
    ARRAY_EACH (label, filter->labels)
        if (!accepts_label(filter, label->key, labels))
            return false;
    return true;
}

bool filter_accepts_interval(const struct filter *filter, int64_t start, int64_t duration)
{
    return (!filter->has_since || start + duration > filter->since) &&
           (!filter->has_until || start < filter->until) &&
           (!filter_fixes_samples(filter) || start < filter->snapshot->until);
}

unsigned filter_match_function(const struct filter *filter, const char *name)
{
    unsigned matches = 0;
    ARRAY_EACH (pattern, filter->focus)
        if (!(matches & MATCHES_FOCUS) && pattern_matches(*pattern, name))
            matches |= MATCHES_FOCUS;
    ARRAY_EACH (pattern, filter->ignore)
        if (pattern_matches(*pattern, name))
            return matches | MATCHES_IGNORE;
    return matches;
}

bool filter_check_matches(const struct filter *filter, struct error *err)
{
    ARRAY_EACH (pattern, filter->focus)
        if (!pattern_check(*pattern, err))
            return error_wrap(err, "--focus");
    ARRAY_EACH (pattern, filter->ignore)
        if (!pattern_check(*pattern, err))
            return error_wrap(err, "--ignore");
    return true;
}

bool filter_accepts_matches(const struct filter *filter, unsigned matches)
{
    return !(matches & MATCHES_IGNORE) && (filter->focus.count == 0 || (matches & MATCHES_FOCUS));
}
