#include "collector/profile/times.h"

enum {
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

static int64_t round_up(int64_t value, int64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* A step holds whole buckets, and has a length that people count time in. */
static int64_t choose_step(const struct profile_request *request, int64_t span_s, int64_t widest_s)
{
    static const int64_t familiar[] = {
        1,        2,          5,          10,          20,          30,
        MINUTE,   2 * MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE, HOUR,
        2 * HOUR, 3 * HOUR,   6 * HOUR,   12 * HOUR,   DAY,
    };
    if (request->step_s >= span_s / PROFILE_MAX_STEPS + 1)
        return round_up(request->step_s, widest_s);
    int64_t steps =
        request->step_s ? PROFILE_MAX_STEPS : MIN(request->time_steps, PROFILE_MAX_STEPS);
    int64_t least = round_up(span_s, steps) / steps;
    for (size_t i = 0; i < COUNT_OF(familiar); i++)
        if (familiar[i] >= least && familiar[i] % widest_s == 0)
            return familiar[i];
    return round_up(least > DAY ? round_up(least, DAY) : least, widest_s);
}

void times_plan_steps(struct profile *profile, const struct profile_request *request,
                      const struct selected_buckets *buckets)
{
    if (buckets->list.count == 0)
        return;
    int64_t start = buckets->list.items[0].time, end = start, widest_s = 1;
    ARRAY_EACH (bucket, buckets->list) {
        end = MAX(end, bucket->time + bucket->duration);
        widest_s = MAX(widest_s, bucket->duration);
    }
    int64_t step = profile->step_s = choose_step(request, end - start, widest_s);
    for (int64_t time = start - (start % step + step) % step; time < end; time += step)
        ARRAY_PUSH(profile->groups, (struct profile_group){.time = time});
}

double watch_add(struct watch *watch, int64_t time, int64_t duration, int64_t watched_ms)
{
    int64_t start_ms = watch->total_ms ? MAX(time * 1000, watch->until_ms) : time * 1000;
    watched_ms = MIN(watched_ms, (time + duration) * 1000 - start_ms);
    if (watched_ms <= 0)
        return 0;
    watch->total_ms += watched_ms;
    watch->until_ms = start_ms + watched_ms;
    return (double)watched_ms / 1000;
}

static void find_span(struct profile *profile, const struct selected_buckets *buckets)
{
    ARRAY_EACH (bucket, buckets->list) {
        if (bucket->weight == 0)
            continue;
        int64_t end = bucket->time + bucket->duration;
        bool is_first = profile->start_time == profile->end_time;
        profile->start_time = is_first ? bucket->time : profile->start_time;
        profile->end_time = is_first ? end : MAX(profile->end_time, end);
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

/* One version may follow another on a host in the middle of a bucket. Such a bucket counts for as
 * long as its samples would take at the rate of the others. This gives that rate, or 0. */
static double find_inner_weight_a_ms(const struct profile *profile,
                                     const struct selected_buckets *buckets)
{
    double weight = 0, watched_ms = 0;
    ARRAY_EACH (bucket, buckets->list) {
        if (is_in_span(profile, bucket) && !is_shared_edge(profile, bucket)) {
            weight += bucket->weight;
            watched_ms += (double)bucket->watched_ms;
        }
    }
    return weight > 0 && watched_ms > 0 ? weight / watched_ms : 0;
}

void times_add(struct profile *profile, const struct profile_request *request,
               const struct selected_buckets *buckets)
{
    find_span(profile, buckets);
    double inner_rate = request->trims_seconds ? find_inner_weight_a_ms(profile, buckets) : 0;
    struct watch watch = {0};
    ARRAY_EACH (bucket, buckets->list) {
        if (request->trims_seconds && !is_in_span(profile, bucket))
            continue;
        int64_t watched_ms = bucket->watched_ms;
        profile->has_unsure_seconds |=
            request->trims_seconds && inner_rate == 0 && bucket->is_shared;
        if (inner_rate > 0 && is_shared_edge(profile, bucket))
            watched_ms = (int64_t)MIN((double)watched_ms, bucket->weight / inner_rate + 0.5);
        double seconds = watch_add(&watch, bucket->time, bucket->duration, watched_ms);
        if (request->time_steps)
            profile->groups.items[times_step_at(profile, bucket->time)].seconds += seconds;
    }
    profile->seconds = (double)watch.total_ms / 1000;
    if (!request->time_steps && !times_are_by_host(request))
        ARRAY_EACH (group, profile->groups)
            group->seconds = profile->seconds;
}
