/* The time that a profile covers, worked out from the buckets that its request selects. */
#pragma once
#include "collector/profile/profile.h"

/* One in which a selected host was watched. */
struct selected_bucket {
    int64_t id; /* For the source's own use. */
    int64_t time, duration, watched_ms;
    double weight;  /* Of its selected samples; negative if the source had no need to look. */
    bool is_shared; /* The selected hosts have other samples in it too. */
};

struct selected_buckets {
    ARRAY(struct selected_bucket) list; /* In order of time. */
};

/* Adds the groups by time. */
void times_plan_steps(struct profile *profile, const struct profile_request *request,
                      const struct selected_buckets *buckets);

static inline uint32_t times_step_at(const struct profile *profile, int64_t time)
{
    return (uint32_t)((time - profile->groups.items[0].time) / profile->step_s);
}

/* Sets the profile's span and seconds, and those of its groups unless they are hosts. */
void times_add(struct profile *profile, const struct profile_request *request,
               const struct selected_buckets *buckets);

static inline bool times_are_by_host(const struct profile_request *request)
{
    return request->group_by && field_by_name(request->group_by) == FIELD_HOST;
}

/* Adds up watched time. Buckets of different widths or imports can overlap, and no time may count
 * twice. All zeroes is none. */
struct watch {
    int64_t total_ms, until_ms;
};

/* Buckets come in order of time. Returns the seconds that are new. */
double watch_add(struct watch *watch, int64_t time, int64_t duration, int64_t watched_ms);
