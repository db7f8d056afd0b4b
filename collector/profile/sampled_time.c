#include "collector/profile/sampled_time.h"

/* The values of `verdicts`. A span that passes the filter and is in a group has FIRST_GROUP plus
 * the group's index. */
enum {
    REJECTED = 1,
    NO_GROUP,
    FIRST_GROUP,
};

void sampled_time_deinit(struct sampled_time *time)
{
    intervals_deinit(&time->all);
    intervals_deinit(&time->selected);
    intervals_deinit(&time->of_agents);
    for (size_t i = 0; i < time->group_count; i++)
        intervals_deinit(&time->groups[i]);
    free(time->groups);
    map_deinit(&time->verdicts);
}

bool sampled_time_needs_labels(const struct profile_request *request)
{
    SCOPED(grouping) grouping;
    grouping_init(&grouping, request->group_by);
    return request->filter->labels.count > 0 || (grouping.has_label && grouping.has_own_times);
}

bool sampled_time_needs_spans(const struct profile_request *request,
                              const selected_buckets *buckets)
{
    ARRAY_EACH (bucket, *buckets)
        if (bucket->watched_ms < bucket->end_ms - bucket->first_ms)
            return true;
    return sampled_time_needs_labels(request);
}

static uint64_t judge_span(struct builder *builder, const struct span *span)
{
    if (!filter_accepts_labels(builder->request->filter, span->labels))
        return REJECTED;
    if (!builder->grouping.has_own_times)
        return NO_GROUP;
    struct group_values values = {.fields[FIELD_HOST] = span->host, .labels = span->labels};
    AUTO_FREE char *name = grouping_name(&builder->grouping, &values);
    if (!names_has(&builder->profile->group_names, name))
        return NO_GROUP;
    return FIRST_GROUP + builder_group(builder, name);
}

void sampled_time_add(struct sampled_time *time, struct builder *builder, const struct span *span)
{
    if (!span->is_of_process)
        intervals_add(&time->all, span->interval);
    struct map_key parts[] = {map_key_of_string(span->labels),
                              map_key_of_string(builder->grouping.has_host ? span->host : "")};
    uint64_t *verdict = map_slot(&time->verdicts, map_key_of_bytes(parts, sizeof parts));
    *verdict = *verdict ?: judge_span(builder, span);
    if (*verdict == REJECTED)
        return;
    intervals_add(&time->selected, span->interval);
    if (!span->is_of_process)
        intervals_add(&time->of_agents, span->interval);

    if (*verdict < FIRST_GROUP)
        return;
    if (!time->groups) {
        time->group_count = builder->profile->groups.count;
        time->groups = NEW_ARRAY(struct intervals, time->group_count);
    }
    intervals_add(&time->groups[*verdict - FIRST_GROUP], span->interval);
}

static struct interval range_of(const struct selected_bucket *bucket)
{
    return (struct interval){bucket->time * 1000 + bucket->first_ms,
                             bucket->time * 1000 + (bucket->end_ms ?: bucket->watched_ms)};
}

/* Replaces the bucket's watched_ms with the time of the selected spans, if they describe all of it.
 * They do not if it is from release 1, in whole or in part. */
static void measure_bucket(struct sampled_time *time, struct selected_bucket *bucket)
{
    struct interval range = range_of(bucket);
    int64_t selected_ms = intervals_within(&time->selected, range);
    bucket->has_spans = intervals_contain(&time->all, range.start_ms) &&
                        intervals_contain(&time->all, range.end_ms - 1) &&
                        (selected_ms > 0 || bucket->weight == 0);
    if (bucket->has_spans)
        bucket->watched_ms = selected_ms;
}

/* Sets the profile's start and end to the range of the buckets that may hold selected samples. */
static void set_extent(struct profile *profile, const selected_buckets *buckets)
{
    ARRAY_EACH (bucket, *buckets) {
        if (bucket->weight == 0)
            continue;
        if (profile->start_time == profile->end_time)
            profile->start_time = profile->end_time = bucket->time;
        profile->end_time = MAX(profile->end_time, bucket->time + bucket->duration);
    }
}

static bool is_in_extent(const struct profile *profile, const struct selected_bucket *bucket)
{
    return bucket->time + bucket->duration > profile->start_time &&
           bucket->time < profile->end_time;
}

static bool is_shared_edge(const struct profile *profile, const struct selected_bucket *bucket)
{
    return bucket->is_shared && (bucket->time == profile->start_time ||
                                 bucket->time + bucket->duration == profile->end_time);
}

/* Returns the selected weight per sampled millisecond, or 0 if that is unknown. The first and last
 * time buckets are left out if they also hold samples that the filter rejects.
 *
 * A deploy can replace one version with the next in the middle of a bucket, so the selected version
 * ran for only a part of its first or last bucket. Where spans do not give that part, it is
 * estimated as the time that the bucket's selected samples would take at this rate. */
static double inner_weight_per_ms(const struct profile *profile, const selected_buckets *buckets)
{
    double weight = 0, watched_ms = 0;
    ARRAY_EACH (bucket, *buckets) {
        if (is_in_extent(profile, bucket) && !is_shared_edge(profile, bucket)) {
            weight += bucket->weight;
            watched_ms += (double)bucket->watched_ms;
        }
    }
    return weight > 0 && watched_ms > 0 ? weight / watched_ms : 0;
}

/* Returns how many of the bucket's watched_ms count. */
static int64_t trim_bucket(struct sampled_time *time, const struct builder *builder,
                           const struct selected_bucket *bucket, double inner_rate)
{
    struct profile *profile = builder->profile;
    bool has_labels = builder->request->filter->labels.count > 0;
    int64_t least_ms = 0;
    if (has_labels && bucket->has_spans) {
        least_ms =
            MAX(intervals_within(&time->of_agents, range_of(bucket)), bucket->watched_ms - 999);
    } else if (!has_labels && !builder->request->trims_seconds) {
        return bucket->watched_ms;
    } else if (!is_in_extent(profile, bucket)) {
        return 0;
    } else if (inner_rate == 0 && bucket->is_shared) {
        profile->has_unsure_seconds = true;
    }
    if (inner_rate == 0 || !is_shared_edge(profile, bucket))
        return bucket->watched_ms;
    return MAX(least_ms,
               (int64_t)MIN((double)bucket->watched_ms, bucket->weight / inner_rate + 0.5));
}

/* Gives each value of a label, or each host, the time of its own spans. `counted` is the profile's
 * time, and `described` the part of it that has spans. */
static void count_groups(struct sampled_time *time, const struct builder *builder,
                         struct intervals *counted, struct intervals *described)
{
    struct profile *profile = builder->profile;
    int64_t unknown_ms = intervals_total(counted) - intervals_total(described);
    bool has_own_times = sampled_time_needs_labels(builder->request);
    for (size_t i = 0; i < profile->groups.count; i++) {
        struct intervals *own = has_own_times && i < time->group_count ? &time->groups[i] : NULL;
        int64_t own_ms = own ? intervals_shared(own, described) : 0;
        /* The time before there were spans counts for the groups that existed when they began. */
        if (own_ms > 0 && intervals_contain(own, described->list.items->start_ms))
            own_ms += unknown_ms;
        profile->groups.items[i].seconds = own_ms > 0 ? (double)own_ms / 1000 : profile->seconds;
    }
}

void sampled_time_count(struct sampled_time *time, const struct builder *builder,
                        selected_buckets *buckets)
{
    struct profile *profile = builder->profile;
    set_extent(profile, buckets);
    ARRAY_EACH (bucket, *buckets)
        measure_bucket(time, bucket);
    double inner_rate = inner_weight_per_ms(profile, buckets);
    SCOPED(intervals) counted = {0};
    SCOPED(intervals) described = {0};
    ARRAY_EACH (bucket, *buckets) {
        int64_t kept_ms = trim_bucket(time, builder, bucket, inner_rate);
        struct interval range = range_of(bucket);
        if (bucket->has_spans && kept_ms > 0)
            intervals_add_within(&described, &time->selected, range);
        if (bucket->has_spans && kept_ms == bucket->watched_ms)
            intervals_add_within(&counted, &time->selected, range);
        else
            intervals_add(&counted, (struct interval){range.start_ms, range.start_ms + kept_ms});
    }
    profile->seconds = (double)intervals_total(&counted) / 1000;

    if (!builder->request->time_steps) {
        count_groups(time, builder, &counted, &described);
        return;
    }
    ARRAY_EACH (step, profile->groups) {
        struct interval range = {step->time * 1000, (step->time + profile->step_s) * 1000};
        step->seconds = (double)intervals_within(&counted, range) / 1000;
    }
}
