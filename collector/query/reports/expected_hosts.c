#include "collector/query/reports/expected_hosts.h"

/* A host is expected to run a service that it ran this long before the range, or as long before as
 * the range lasts. */
#define MIN_LOOK_BACK_S 3600

struct host_spans {
    struct intervals sampled;  /* When an agent sampled the host. */
    struct intervals selected; /* When it did so under labels that pass the filter. */
    /* These are 0 if there are no such processes. */
    int64_t selected_start_ms; /* When the first process whose labels pass the filter began. */
    int64_t other_start_ms;    /* When the last one began that has other values for those labels. */
};

struct survey {
    const struct filter *filter;
    struct names names;
    ARRAY(struct host_spans) hosts; /* In the order of `names`. */
    struct map verdicts;            /* Caches judge_labels. */
};

enum label_verdict {
    LABELS_SELECTED = 1,
    LABELS_OTHER,
    LABELS_UNRELATED,
};

static void survey_deinit(struct survey *survey)
{
    ARRAY_EACH (host, survey->hosts) {
        intervals_deinit(&host->sampled);
        intervals_deinit(&host->selected);
    }
    ARRAY_FREE(survey->hosts);
    names_deinit(&survey->names);
    map_deinit(&survey->verdicts);
}

static enum label_verdict judge_labels(const struct filter *filter, const char *labels_json)
{
    if (filter_accepts_labels(filter, labels_json))
        return LABELS_SELECTED;
    json_auto_t *labels = json_loads(labels_json, 0, NULL);
    ARRAY_EACH (label, filter->labels)
        if (!json_object_get(labels, label->key))
            return LABELS_UNRELATED;
    return LABELS_OTHER;
}

static void add_span(void *context, const struct span *span)
{
    struct survey *survey = context;
    if (!filter_accepts(survey->filter, FIELD_HOST, span->host))
        return;
    uint32_t number = names_intern(&survey->names, span->host);
    if (number == survey->hosts.count)
        ARRAY_PUSH(survey->hosts, (struct host_spans){0});
    struct host_spans *host = &survey->hosts.items[number];
    uint64_t *verdict = map_slot(&survey->verdicts, map_key_of_string(span->labels));
    *verdict = *verdict ?: judge_labels(survey->filter, span->labels);

    int64_t start_ms = span->interval.start_ms;
    if (!span->is_of_process) {
        intervals_add(&host->sampled, span->interval);
        if (*verdict == LABELS_SELECTED)
            intervals_add(&host->selected, span->interval);
    } else if (*verdict == LABELS_SELECTED) {
        host->selected_start_ms = MIN(host->selected_start_ms ?: start_ms, start_ms);
    } else if (*verdict == LABELS_OTHER) {
        host->other_start_ms = MAX(host->other_start_ms, start_ms);
    }
}

/* A process's label is taken to last as long as the agent, unless another value has followed it, as
 * after an upgrade. */
static double expected_seconds(struct host_spans *host, struct interval range)
{
    int64_t ms = intervals_within(&host->selected, range);
    if (ms == 0 && host->selected_start_ms && host->other_start_ms <= host->selected_start_ms) {
        range.start_ms = MAX(range.start_ms, host->selected_start_ms);
        ms = intervals_within(&host->sampled, range);
    }
    return (double)ms / 1000;
}

/* Returns whether the filter selects by something that spans do not record, such as a service. */
static bool selects_programs(const struct filter *filter)
{
    struct filter fields = *filter;
    fields.values[FIELD_HOST].count = fields.labels.count = 0;
    return filter_narrows_series(&fields);
}

/* Lists the hosts that had selected samples between `since` and the start of the range. */
static bool list_earlier_hosts(struct report_context *context, const struct profile *profile,
                               int64_t since, struct names *hosts, struct error *err)
{
    struct filter earlier = context->request->filter;
    if (!earlier.has_since)
        return true;
    earlier.event = profile->event;
    earlier.focus.count = earlier.ignore.count = 0;
    earlier.since = since;
    earlier.until = profile->start_time;
    earlier.has_until = true;
    struct profile_request shape = {&earlier, PROFILE_SUMS, .group_by = field_names[FIELD_HOST]};
    SCOPED(profile) sums = {0};
    if (!source_profile(context->source, &shape, &sums, err))
        return false;
    for (uint32_t i = 0; i < sums.groups.count; i++)
        if (sums.groups.items[i].whole.count > 0)
            names_intern(hosts, names_text(&sums.group_names, i));
    return true;
}

bool expected_hosts_add(struct report_context *context, struct profile *profile, struct error *err)
{
    const struct filter *filter = &context->request->filter;
    struct interval range = {profile->start_time * 1000, profile->end_time * 1000};
    int64_t since =
        profile->start_time - MAX(profile->end_time - profile->start_time, MIN_LOOK_BACK_S);
    SCOPED(survey) survey = {filter};
    struct span_request spans = {
        profile->event, {since * 1000, range.end_ms}, filter->labels.count > 0, add_span, &survey};
    spans.snapshot = filter->snapshot;
    SCOPED(names) earlier = {0};
    bool needs_earlier = selects_programs(filter);
    if (!context->source->methods->spans(context->source, &spans, err) ||
        (needs_earlier && !list_earlier_hosts(context, profile, since, &earlier, err)))
        return false;

    ARRAY_EACH (group, profile->groups)
        if (group->whole.count == 0)
            group->seconds = 0;
    for (uint32_t i = 0; i < survey.hosts.count; i++) {
        struct host_spans *host = &survey.hosts.items[i];
        const char *name = names_text(&survey.names, i);
        uint32_t number = names_intern(&profile->group_names, name);
        if (number == profile->groups.count)
            ARRAY_PUSH(profile->groups, (struct profile_group){0});
        struct profile_group *group = &profile->groups.items[number];
        bool is_expected = group->whole.count > 0 ? host->selected.list.count == 0
                                                  : !needs_earlier || names_has(&earlier, name);
        if (is_expected)
            group->seconds = MAX(group->seconds, expected_seconds(host, range));
    }
    return true;
}
