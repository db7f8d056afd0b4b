/* Which samples a report covers, whatever their source. A filter owns its strings.
 *
 * Several values of one field, or of one label, are alternatives. Everything else must all hold. */
#pragma once
#include <regex.h>

#include "shared/options/options.h"

enum field {
    FIELD_HOST,
    FIELD_SERVICE,
    FIELD_CONTAINER,
    FIELD_COMM,
    FIELD_THREAD,
    FIELD_PID,
    FIELD_STATE,
    FIELD_COUNT,
};

extern const char *const field_names[FIELD_COUNT];
enum field field_by_name(const char *name); /* FIELD_COUNT if there is none. */

struct filter {
    char *event; /* NULL leaves the choice to the source. */
    ARRAY(char *) values[FIELD_COUNT];
    ARRAY(struct filter_label { char *key, *value; }) labels;
    ARRAY(regex_t *) focus, ignore;
    bool has_since, has_until;
    int64_t since, until; /* Unix seconds; until is exclusive. */
};

extern const struct option_spec filter_options[];

/* Adds one condition, named as in filter_options. Ages count back from now. */
bool filter_add(struct filter *filter, const char *name, const char *value, int64_t now,
                struct error *err);
/* Adds those of the options that are filters. */
bool filter_add_options(struct filter *filter, const struct options *options, struct error *err);
void filter_deinit(struct filter *filter);

/* Whether there is any condition on fields or labels, on time, on functions. */
bool filter_narrows_series(const struct filter *filter);
bool filter_narrows_time(const struct filter *filter);
bool filter_narrows_stacks(const struct filter *filter);

/* Whether the wanted value also selects those that start with it. */
bool filter_is_prefix(enum field field, const char *wanted);
bool filter_accepts(const struct filter *filter, enum field field, const char *value);
bool filter_accepts_labels(const struct filter *filter, const char *labels_json);
bool filter_accepts_interval(const struct filter *filter, int64_t start, int64_t duration);

/* A stack is judged by the bitwise or of its functions' marks. */
unsigned filter_mark_function(const struct filter *filter, const char *name);
bool filter_accepts_marks(const struct filter *filter, unsigned marks);
