#include "collector/query/sqlite/explain.h"

#include <inttypes.h>

#include "collector/query/moment.h"
#include "shared/text.h"

enum {
    LISTED_VALUES = 8
};

static const char *const stored_values_sql[FIELD_COUNT] = {
    [FIELD_HOST] = "SELECT name FROM _hosts ORDER BY 1",
    [FIELD_SERVICE] = "SELECT DISTINCT service FROM _workloads ORDER BY 1",
    [FIELD_CONTAINER] = "SELECT DISTINCT container FROM _workloads ORDER BY 1",
    [FIELD_COMM] = "SELECT DISTINCT comm FROM _workloads ORDER BY 1",
    [FIELD_THREAD] = "SELECT DISTINCT thread FROM _series ORDER BY 1",
    [FIELD_PID] = "SELECT DISTINCT pid FROM _series WHERE pid >= 0 ORDER BY 1",
    [FIELD_STATE] = "SELECT DISTINCT state FROM _series ORDER BY 1",
};

static void append_listed(struct buffer *list, size_t *count, const char *value)
{
    if (*value && ++*count <= LISTED_VALUES)
        buffer_printf(list, "%s%s", *count > 1 ? ", " : "", value);
}

/* NULL if the query yields the wanted value, or one that the filter accepts in the field. */
static char *explain_absent(struct reader *reader, const char *sql, const char *what,
                            const char *wanted, const struct filter *filter, enum field field)
{
    SCOPED_BUFFER list = {0};
    size_t count = 0;
    AUTO_FREE char *nearest = NULL;
    struct text_guess guess = {.word = wanted};
    AUTO_ROWS rows = reader_prepare(reader, sql);
    while (reader_next(reader, rows)) {
        const char *value = reader_text(rows, 0);
        if (field == FIELD_COUNT ? strcmp(value, wanted) == 0
                                 : filter_accepts(filter, field, value))
            return NULL;
        append_listed(&list, &count, value);
        if (*value && field != FIELD_PID)
            text_guess_consider(&guess, value);
        if (guess.best == value) { /* The row's text does not outlive the row. */
            string_replace(&nearest, value);
            guess.best = nearest;
        }
    }
    if (count > LISTED_VALUES && nearest)
        return string_format("no such %s: '%s'; did you mean '%s'?", what, wanted, nearest);
    if (count > LISTED_VALUES)
        buffer_printf(&list, " and %zu more", count - LISTED_VALUES);
    return string_format("no such %s: '%s'; the data has %s", what, wanted,
                         count ? buffer_string(&list) : "none");
}

static char *explain_values(struct reader *reader, const struct filter *filter)
{
    char *why = NULL;
    if (filter->event)
        why = explain_absent(reader, "SELECT name FROM _events ORDER BY 1", "event", filter->event,
                             filter, FIELD_COUNT);
    for (enum field field = 0; !why && field < FIELD_COUNT; field++)
        if (filter->values[field].count > 0)
            why = explain_absent(reader, stored_values_sql[field], field_names[field],
                                 filter->values[field].items[0], filter, field);
    for (size_t i = 0; !why && i < filter->labels.count; i++) {
        const struct filter_label *label = &filter->labels.items[i];
        AUTO_FREE char *pair = string_format("%s=%s", label->key, label->value);
        if (*label->value)
            why = explain_absent(reader,
                                 "SELECT DISTINCT key || '=' || value "
                                 "FROM _workloads, json_each(labels) ORDER BY 1",
                                 "label", pair, filter, FIELD_COUNT);
    }
    return why;
}

char *explain_empty(struct reader *reader, const struct filter *filter,
                    const struct profile *profile)
{
    if (profile->total.count > 0)
        return string_format("none of the %" PRIu64 " %s samples has a stack that passes %s",
                             profile->total.count, profile->event,
                             !filter->ignore.count  ? "--focus"
                             : !filter->focus.count ? "--ignore"
                                                    : "--focus and --ignore");
    if (!reader_integer(reader, "SELECT EXISTS (SELECT 1 FROM _totals)", 0))
        return string_copy("no samples are stored yet; record some, or see `farstack status`");
    char *why = explain_values(reader, filter);
    if (why)
        return why;
    if (!filter_narrows_time(filter))
        return string_copy("no samples pass all the filters together; drop one of them");
    int64_t first = reader_integer(reader, "SELECT min(time) FROM _buckets", 0);
    int64_t end = reader_integer(reader, "SELECT max(time + duration) FROM _buckets", 0);
    return string_format("no %ssamples in that range of time; there is data only from %s to %s",
                         filter_accepts_interval(filter, first, end - first) ? "such " : "",
                         MOMENT_TEXT(first), MOMENT_TEXT(end));
}
