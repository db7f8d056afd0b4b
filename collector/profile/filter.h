/* A filter selects the samples that a report covers. It means the same for SQLite and ClickHouse,
 * and it owns its strings.
 *
 * If an option such as --host, or one label, is given several values, a sample may match any one of
 * them. Conditions from different options and on different labels must all hold. */
#pragma once
#include "collector/profile/pattern.h"
#include "collector/profile/snapshot.h"
#include "shared/options/options.h"

/* The properties of a sample that a report can filter and group by, besides its labels. The samples
 * that agree in their event and in all fields and labels are called a series. */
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
enum field field_by_name(const char *name); /* Returns FIELD_COUNT for an unknown name. */

/* Returns whether the field varies within a stratum, the set of rows whose sums thinning keeps. */
static inline bool field_splits_strata(enum field field)
{
    return field != FIELD_HOST && field != FIELD_SERVICE && field != FIELD_COUNT;
}

/* Says which frames of the selected stacks a report shows. It never changes which samples count. */
enum shown_frames {
    SHOW_ALL_FRAMES,
    SHOW_RUNTIME_FRAMES, /* Only the frames that have a language, in the stacks that have any. */
    SHOW_NATIVE_FRAMES,  /* Only the frames that have no language. */
    SHOWN_FRAMES_COUNT,
};

extern const char *const shown_frames_names[SHOWN_FRAMES_COUNT];

struct filter {
    char *event; /* If NULL, the event is chosen when the profile is loaded. */
    ARRAY(char *) values[FIELD_COUNT];
    ARRAY(struct filter_label { char *key, *value; }) labels;
    ARRAY(struct pattern *) focus, ignore; /* These see the frames that `frames` hides, too. */
    enum shown_frames frames;
    bool has_since, has_until;
    int64_t since, until;      /* Unix seconds; until is exclusive. */
    struct snapshot *snapshot; /* If NULL, the filter selects from all that is stored. */
};

/* Returns whether the filter selects only from the samples of its snapshot. */
static inline bool filter_fixes_samples(const struct filter *filter)
{
    return filter->snapshot && filter->snapshot->fixes_samples;
}

extern const struct option_spec filter_options[];

/* Adds a condition for the option of that name. An age such as "15m" counts back from `now`. */
bool filter_add(struct filter *filter, const char *name, const char *value, int64_t now,
                struct error *err);
/* Adds a condition for each of filter_options that the user gave. */
bool filter_add_options(struct filter *filter, const struct options *options, struct error *err);
void filter_deinit(struct filter *filter);

/* The first returns whether the filter has a condition on an `enum field` or a label, and the
 * second whether it has --since or --until. */
bool filter_narrows_series(const struct filter *filter);
bool filter_narrows_time(const struct filter *filter);
/* Returns whether the filter has a condition on a field that splits strata. */
bool filter_splits_strata(const struct filter *filter);

/* Returns whether `wanted` selects all values that start with it, as a short container id does. */
bool filter_is_prefix(enum field field, const char *wanted);
bool filter_accepts(const struct filter *filter, enum field field, const char *value);
bool filter_accepts_labels(const struct filter *filter, const char *labels_json);
bool filter_accepts_interval(const struct filter *filter, int64_t start, int64_t duration);

/* Returns bits that say whether a function matches --focus and whether it matches --ignore. */
unsigned filter_match_function(const struct filter *filter, const char *name);
/* Fails if any such match has hit a limit, so that its result and all later ones are wrong. */
bool filter_check_matches(const struct filter *filter, struct error *err);
/* Returns whether a stack is kept, given the OR of filter_match_function over its functions. */
bool filter_accepts_matches(const struct filter *filter, unsigned matches);
