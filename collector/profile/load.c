#include "collector/profile/load.h"

enum {
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

/* Adds up the time for which a host was sampled. Buckets can overlap if they differ in width or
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

void profile_load_add_host_time(struct profile_load *load, uint32_t group, int64_t time,
                                int64_t duration, int64_t watched_ms)
{
    struct watch *watch = &load->host_watches[group];
    int64_t start_ms = watch->total_ms ? MAX(time * 1000, watch->until_ms) : time * 1000;
    watched_ms = MIN(watched_ms, (time + duration) * 1000 - start_ms);
    if (watched_ms <= 0)
        return;
    watch->total_ms += watched_ms;
    watch->until_ms = start_ms + watched_ms;
}

/* Lowers each host's seconds to the time in which it was itself being sampled. */
static void limit_host_seconds(struct profile_load *load)
{
    struct profile *profile = load->builder.profile;
    for (size_t i = 0; i < profile->groups.count; i++) {
        double *seconds = &profile->groups.items[i].seconds;
        *seconds = MIN(*seconds, (double)load->host_watches[i].total_ms / 1000);
    }
}

struct interval profile_load_range(const struct profile_load *load)
{
    struct interval range = {INT64_MAX, INT64_MIN};
    ARRAY_EACH (bucket, load->buckets) {
        range.start_ms = MIN(range.start_ms, bucket->time * 1000);
        range.end_ms = MAX(range.end_ms, (bucket->time + bucket->duration) * 1000);
    }
    return range;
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
    grouping_init(&builder->grouping, request->group_by);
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
    bool is_by_host = request->group_by && field_by_name(request->group_by) == FIELD_HOST;
    if (is_by_host) {
        load->host_watches = NEW_ARRAY(struct watch, builder->profile->groups.count);
        steps->read_host_times(context);
    }
    if (steps->read_overlaps)
        steps->read_overlaps(context);
    if (steps->read_spans && sampled_time_needs_spans(request, &load->buckets))
        steps->read_spans(context);
    sampled_time_count(&load->time, builder, &load->buckets);
    host_edges_trim(&load->edges, builder, &load->buckets);
    if (is_by_host)
        limit_host_seconds(load);
}

void profile_load_deinit(struct profile_load *load)
{
    builder_deinit(&load->builder);
    ARRAY_FREE(load->buckets);
    sampled_time_deinit(&load->time);
    free(load->host_watches);
    host_edges_deinit(&load->edges);
}
