#include "collector/profile/load.h"

enum {
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

/* Adds up the time for which something was sampled. Buckets can overlap if they differ in width or
 * come from different imports, and the overlap must count only once. */
struct watch {
    int64_t total_ms;
    int64_t until_ms; /* The time before this has been counted. */
};

static int64_t round_up(int64_t value, int64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Returns the length of a time step in seconds. It is a multiple of the widest time bucket, so that
 * no bucket spans two steps. Unless the request gives a length, a round one such as 5m is
 * chosen. */
static int64_t choose_step(const struct profile_request *request, int64_t span_s, int64_t widest_s)
{
    static const int64_t round_steps[] = {
        1,        2,          5,          10,          20,          30,
        MINUTE,   2 * MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE, HOUR,
        2 * HOUR, 3 * HOUR,   6 * HOUR,   12 * HOUR,   DAY,
    };
    if (request->step_s >= span_s / PROFILE_MAX_STEPS + 1)
        return round_up(request->step_s, widest_s);
    /* Any requested step_s would make too many steps here, so the shortest allowed one is used. */
    int64_t steps =
        request->step_s ? PROFILE_MAX_STEPS : MIN(request->time_steps, PROFILE_MAX_STEPS);
    int64_t least = round_up(span_s, steps) / steps;
    for (size_t i = 0; i < COUNT_OF(round_steps); i++)
        if (round_steps[i] >= least && round_steps[i] % widest_s == 0)
            return round_steps[i];
    return round_up(least > DAY ? round_up(least, DAY) : least, widest_s);
}

static void add_time_groups(struct profile_load *load)
{
    struct profile *profile = load->builder.profile;
    int64_t start = load->buckets.items[0].time, end = start, widest_s = 1;
    ARRAY_EACH (bucket, load->buckets) {
        end = MAX(end, bucket->time + bucket->duration);
        widest_s = MAX(widest_s, bucket->duration);
    }
    int64_t step = choose_step(load->builder.request, end - start, widest_s);
    profile->step_s = step;
    start -= (start % step + step) % step; /* This rounds down, even if the time is negative. */
    for (int64_t time = start; time < end; time += step)
        ARRAY_PUSH(profile->groups, (struct profile_group){.time = time});
}

/* Counts an interval in which sampling ran for watched_ms, and returns how many of those seconds
 * were not counted before. Intervals must come in order of their start. */
static double watch_add(struct watch *watch, int64_t time, int64_t duration, int64_t watched_ms)
{
    int64_t start_ms = watch->total_ms ? MAX(time * 1000, watch->until_ms) : time * 1000;
    watched_ms = MIN(watched_ms, (time + duration) * 1000 - start_ms);
    if (watched_ms <= 0)
        return 0;
    watch->total_ms += watched_ms;
    watch->until_ms = start_ms + watched_ms;
    return (double)watched_ms / 1000;
}

/* Sets the profile's start and end to the range of the buckets that may hold selected samples. */
static void set_span(struct profile_load *load)
{
    struct profile *profile = load->builder.profile;
    ARRAY_EACH (bucket, load->buckets) {
        if (bucket->weight == 0)
            continue;
        if (profile->start_time == profile->end_time)
            profile->start_time = profile->end_time = bucket->time;
        profile->end_time = MAX(profile->end_time, bucket->time + bucket->duration);
    }
}

static bool is_in_span(const struct profile *profile, const struct selected_bucket *bucket)
{
    return bucket->time >= profile->start_time && bucket->time < profile->end_time;
}

static bool is_shared_edge(const struct profile *profile, const struct selected_bucket *bucket)
{
    return bucket->is_shared && (bucket->time == profile->start_time ||
                                 bucket->time + bucket->duration == profile->end_time);
}

/* Returns the selected weight per sampled millisecond, or 0 if that is unknown. The first and last
 * time buckets are left out if they also hold samples that the filter rejects.
 *
 * This rate is for trims_seconds. A deploy can replace one version with the next in the middle of a
 * bucket, so the selected version ran for only a part of its first or last bucket. That part is
 * estimated as the time that the bucket's selected samples would take at this rate. */
static double inner_weight_per_ms(const struct profile_load *load)
{
    const struct profile *profile = load->builder.profile;
    double weight = 0, watched_ms = 0;
    ARRAY_EACH (bucket, load->buckets) {
        if (is_in_span(profile, bucket) && !is_shared_edge(profile, bucket)) {
            weight += bucket->weight;
            watched_ms += (double)bucket->watched_ms;
        }
    }
    return weight > 0 && watched_ms > 0 ? weight / watched_ms : 0;
}

/* Works out how long sampling ran, for the whole profile and for each of its time steps, if any. */
static void count_seconds(struct profile_load *load)
{
    const struct profile_request *request = load->builder.request;
    struct profile *profile = load->builder.profile;
    double inner_rate = request->trims_seconds ? inner_weight_per_ms(load) : 0;
    struct watch watch = {0};
    ARRAY_EACH (bucket, load->buckets) {
        if (request->trims_seconds && !is_in_span(profile, bucket))
            continue;
        int64_t watched_ms = bucket->watched_ms;
        if (request->trims_seconds && inner_rate == 0 && bucket->is_shared)
            profile->has_unsure_seconds = true;
        if (inner_rate > 0 && is_shared_edge(profile, bucket))
            watched_ms = (int64_t)MIN((double)watched_ms, bucket->weight / inner_rate + 0.5);
        double seconds = watch_add(&watch, bucket->time, bucket->duration, watched_ms);
        if (request->time_steps)
            profile->groups.items[profile_group_at(profile, bucket->time)].seconds += seconds;
    }
    profile->seconds = (double)watch.total_ms / 1000;
}

void profile_load_add_host_time(struct profile_load *load, uint32_t group, int64_t time,
                                int64_t duration, int64_t watched_ms)
{
    struct profile *profile = load->builder.profile;
    struct watch *watch = &load->host_watches[group];
    watch_add(watch, time, duration, watched_ms);
    /* The sum can be too high if overlapping time buckets came as one interval, so it is capped. */
    profile->groups.items[group].seconds = MIN((double)watch->total_ms / 1000, profile->seconds);
}

static void sum_variances(const struct builder *builder)
{
    struct profile *profile = builder->profile;
    profile->has_exact_total = !filter_splits_strata(builder->request->filter);
    profile->has_exact_groups = !builder_splits_strata(builder);
    profile->has_exact_rows = profile->has_exact_groups && !builder_needs_stacks(builder);
    ARRAY_EACH (group, profile->groups) {
        profile->variance.whole += group->variance.whole;
        profile->variance.kept += group->variance.kept;
        profile->variance.self += group->variance.self;
        profile->variance.squares_per_weight += group->variance.squares_per_weight;
    }
}

void profile_load_run(struct profile_load *load, const struct load_steps *steps, void *context)
{
    struct builder *builder = &load->builder;
    const struct profile_request *request = builder->request;
    steps->select_buckets(context);
    if (load->buckets.count == 0)
        return;
    if (request->time_steps)
        add_time_groups(load);
    else if (!request->group_by)
        builder_group(builder, "");

    if (builder_needs_stacks(builder))
        steps->read_stacks(context);
    if (builder_is_grouped(builder) || !builder_needs_stacks(builder))
        steps->read_group_costs(context);

    sum_variances(builder);
    set_span(load);
    count_seconds(load);
    if (request->group_by && field_by_name(request->group_by) == FIELD_HOST) {
        load->host_watches = NEW_ARRAY(struct watch, builder->profile->groups.count);
        steps->read_host_times(context);
    } else if (!request->time_steps) {
        ARRAY_EACH (group, builder->profile->groups)
            group->seconds = builder->profile->seconds;
    }
}

void profile_load_deinit(struct profile_load *load)
{
    builder_deinit(&load->builder);
    ARRAY_FREE(load->buckets);
    free(load->host_watches);
}
