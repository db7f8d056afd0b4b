/* Finds where in a profile the requested function was sampled, and groups those places by build. */
#pragma once
#include "collector/profile/profile.h"
#include "collector/query/annotate/code.h"

/* A location that has the function. Its frames are consecutive in profile->frames. */
struct sampled_site {
    uint32_t innermost, own; /* The frames before `own` are inlined into the function. */
    struct cost total;
};

/* One module with one build-id. Lines and addresses mean nothing across builds. */
struct sampled_build {
    const char *module, *build_id; /* The second is "" if the code has none. */
    struct cost total;
    ARRAY(struct sampled_site) sites; /* The costliest comes first. */
    struct function_listing code;     /* It is empty until the caller reads it. */
};

struct sampled_builds {
    ARRAY(struct sampled_build) list; /* The costliest comes first. */
};

/* If `place` is not NULL, only the sites whose build-id starts with it, or whose source file ends
 * in it, are kept. The profile needs PROFILE_LINES. */
void sampled_builds_find(struct sampled_builds *builds, const struct profile *profile,
                         const char *place);
void sampled_builds_deinit(struct sampled_builds *builds);

static inline struct location sampled_site_location(const struct profile *profile,
                                                    const struct sampled_site *site)
{
    const struct profile_frame *frame = &profile->frames.items[site->own];
    return (struct location){.offset = frame->address, .is_return = frame->is_return};
}

struct frame_sum {
    struct cost self, total;
    double self_variance, total_variance;
    size_t last_stack; /* This lets a recursive stack count once. */
};

/* Adds each stack's cost to sums[frame_sums[frame]] for its frames. sums[0] takes the rest. */
void frame_sums_add(const struct profile *profile, const uint32_t *frame_sums,
                    struct frame_sum *sums);
