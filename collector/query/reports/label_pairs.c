/* Suggests what to compare: for each label, the two values that were first seen most recently. For
 * a version, those are the previous release and the latest, whatever they are called. */
#include "collector/profile/grouping.h"
#include "collector/query/reports/context.h"
#include "shared/base/text.h"

/* Dating a value without spans takes a profile, so this is done for only so many values. */
#define MAX_DATED_BY_SAMPLES 24

struct label_value {
    const char *pair; /* KEY=VALUE */
    size_t key_length;
    struct interval seen; /* From its first moment to its last. Both are 0 if that is unknown. */
};

struct dating {
    struct names pairs;
    ARRAY(struct label_value) values; /* In the order of `pairs`, until they are sorted. */
    struct map label_sets; /* Maps the labels of a span to their index in `sets` plus one. */
    ARRAY(struct label_set {
        json_t *labels;
        struct interval seen;
    })
    sets;
    int64_t first_span_ms;
};

static void dating_deinit(struct dating *dating)
{
    names_deinit(&dating->pairs);
    ARRAY_FREE(dating->values);
    map_deinit(&dating->label_sets);
    ARRAY_EACH (set, dating->sets)
        json_decref(set->labels);
    ARRAY_FREE(dating->sets);
}

static void widen(struct interval *seen, struct interval more)
{
    seen->start_ms = seen->end_ms ? MIN(seen->start_ms, more.start_ms) : more.start_ms;
    seen->end_ms = MAX(seen->end_ms, more.end_ms);
}

static void add_span(void *context, const struct span *span)
{
    struct dating *dating = context;
    uint64_t *number = map_slot(&dating->label_sets, map_key_of_string(span->labels));
    if (*number == 0) {
        ARRAY_PUSH(dating->sets, (struct label_set){json_loads(span->labels, 0, NULL)});
        *number = dating->sets.count;
    }
    widen(&dating->sets.items[*number - 1].seen, span->interval);
    dating->first_span_ms = MIN(dating->first_span_ms, span->interval.start_ms);
}

static bool date_by_spans(struct source *source, struct dating *dating, struct error *err)
{
    struct span_request request = {NULL, {0, INT64_MAX}, true, add_span, dating};
    if (!source->methods->spans(source, &request, err))
        return false;
    ARRAY_EACH (set, dating->sets) {
        const char *key;
        json_t *value;
        json_object_foreach(set->labels, key, value)
        {
            AUTO_FREE char *pair = string_format("%s=%s", key, json_string_value(value) ?: "");
            if (names_has(&dating->pairs, pair))
                widen(&dating->values.items[names_intern(&dating->pairs, pair)].seen, set->seen);
        }
    }
    return true;
}

static bool date_by_samples(struct source *source, struct label_value *value, int64_t until,
                            struct error *err)
{
    SCOPED(filter) filter = {.has_until = true, .until = until};
    SCOPED(profile) sums = {0};
    if (!filter_add(&filter, "label", value->pair, 0, err) ||
        !source_profile(source, &(struct profile_request){&filter, PROFILE_SUMS}, &sums, err))
        return false;
    if (sums.total.count > 0)
        widen(&value->seen, (struct interval){sums.start_time * 1000, sums.end_time * 1000});
    return true;
}

static bool have_same_key(const struct label_value *a, const struct label_value *b)
{
    return a->key_length == b->key_length && memcmp(a->pair, b->pair, a->key_length) == 0;
}

/* Orders by key, and then from old to new. Names decide only between values of the same times. */
static int compare_values(const void *left, const void *right)
{
    const struct label_value *a = left, *b = right;
    int order = strncmp(a->pair, b->pair, MIN(a->key_length, b->key_length) + 1);
    order = order ?: COMPARE(a->seen.start_ms, b->seen.start_ms);
    order = order ?: COMPARE(a->seen.end_ms, b->seen.end_ms);
    return order ?: strverscmp(a->pair, b->pair);
}

/* Returns the end of the run of sorted values that have the key of `first`. */
static struct label_value *end_of_key(const struct dating *dating, struct label_value *first)
{
    struct label_value *end = first;
    while (end < dating->values.items + dating->values.count && have_same_key(first, end))
        end++;
    return end;
}

/* Release 1 recorded no spans, so its values are dated by their samples. The values are sorted. */
static bool date_older_values(struct source *source, struct dating *dating, struct error *err)
{
    int64_t start, end;
    if (!source->methods->span(source, &start, &end, err))
        return false;
    /* The bucket in which the spans begin is dated more exactly by them. */
    int64_t until = MIN(dating->first_span_ms / 1000, end);
    struct filter moment = {
        .has_since = true, .since = until, .has_until = true, .until = until + 1};
    SCOPED(profile) bucket = {0};
    if (!source_profile(source, &(struct profile_request){&moment, PROFILE_SUMS}, &bucket, err))
        return false;
    until = bucket.total.count > 0 ? bucket.start_time : until;
    if (start >= until)
        return true;
    size_t room = MAX_DATED_BY_SAMPLES;
    for (size_t i = 0, count; i < dating->values.count; i += count) {
        struct label_value *first = &dating->values.items[i];
        count = (size_t)(end_of_key(dating, first) - first);
        if (count < 2 || count > room)
            continue;
        room -= count;
        for (struct label_value *value = first; value < first + count; value++)
            if (!date_by_samples(source, value, until, err))
                return false;
    }
    return true;
}

/* Drops the values of one key that no selected sample has, such as another service's versions. The
 * others move to the front, in their order. */
static bool keep_selected_values(struct source *source, const struct filter *filter,
                                 struct label_value *values, size_t *count, struct error *err)
{
    struct filter any_stack = *filter;
    any_stack.focus.count = any_stack.ignore.count = 0;
    AUTO_FREE char *key =
        string_format(GROUP_LABEL_PREFIX "%.*s", (int)values->key_length, values->pair);
    struct profile_request request = {&any_stack, PROFILE_SUMS, .group_by = key};
    SCOPED(profile) sums = {0};
    if (!source_profile(source, &request, &sums, err))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        const char *name = values[i].pair + values[i].key_length + 1;
        if (names_has(&sums.group_names, name) &&
            sums.groups.items[names_intern(&sums.group_names, name)].whole.count > 0)
            values[kept++] = values[i];
    }
    *count = kept;
    return true;
}

bool handle_label_pairs(struct report_context *context, struct error *err)
{
    struct source *source = context->source;
    const struct filter *filter = &context->request->filter;
    SCOPED(dating) dating = {.first_span_ms = INT64_MAX};
    if (!source->methods->values(source, VALUES_OF_LABELS, filter, &dating.pairs, err))
        return false;
    ARRAY_EACH (pair, dating.pairs.list)
        ARRAY_PUSH(dating.values, (struct label_value){*pair, strcspn(*pair, "=")});
    if (!date_by_spans(source, &dating, err))
        return false;
    ARRAY_SORT(dating.values, compare_values);
    if (!date_older_values(source, &dating, err))
        return false;
    ARRAY_SORT(dating.values, compare_values);

    struct table *table = &context->table;
    static const char *const columns[] = {"label", "base", "to"};
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        table_add_column(table, columns[i], columns[i], COLUMN_PLAIN);
    size_t room = context->request->limit ?: SIZE_MAX;
    for (size_t next = 0; next < dating.values.count;) {
        struct label_value *first = &dating.values.items[next];
        size_t count = (size_t)(end_of_key(&dating, first) - first);
        next += count;
        if (count >= 2 && room > 0 && filter_narrows_series(filter) &&
            !keep_selected_values(source, filter, first, &count, err))
            return false;
        if (count >= 2 && room == 0) {
            table->omitted_rows++;
        } else if (count >= 2) {
            table_add_text_n(table, first->pair, first->key_length);
            table_add_text(table, first[count - 2].pair + first->key_length + 1);
            table_add_text(table, first[count - 1].pair + first->key_length + 1);
            room--;
        }
    }
    return true;
}
