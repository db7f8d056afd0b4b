#include "collector/profile/profile.h"

#include "shared/base/clock.h"
#include "shared/base/text.h"

const char *const profile_ending_names[ENDING_COUNT] = {
    [ENDING_COMPLETE] = "complete",
    [ENDING_STITCHED] = "stitched",
    [ENDING_TRUNCATED] = "truncated",
    [ENDING_OTHER_STACK] = "other_stack",
    [ENDING_SCRUBBED] = "scrubbed",
    [ENDING_NO_BINARY] = "no_binary",
    [ENDING_NO_UNWIND_INFO] = "no_unwind_info",
    [ENDING_BAD_DATA] = "bad_data",
    [ENDING_UNVERIFIED] = "unverified",
};

const char *const profile_cut_marks[ENDING_COUNT] = {
    [ENDING_TRUNCATED] = "[truncated]",
    [ENDING_OTHER_STACK] = "[other_stack]",
    [ENDING_SCRUBBED] = "[scrubbed]",
    [ENDING_NO_BINARY] = "[no_binary]",
    [ENDING_NO_UNWIND_INFO] = "[no_unwind_info]",
    [ENDING_BAD_DATA] = "[bad_data]",
};

void profile_deinit(struct profile *profile)
{
    free(profile->event);
    free(profile->why_empty);
    names_deinit(&profile->names);
    names_deinit(&profile->modules);
    names_deinit(&profile->files);
    names_deinit(&profile->build_ids);
    names_deinit(&profile->group_names);
    ARRAY_FREE(profile->groups);
    ARRAY_FREE(profile->sites);
    map_deinit(&profile->function_numbers);
    ARRAY_FREE(profile->functions);
    ARRAY_FREE(profile->nodes);
    ARRAY_FREE(profile->samples);
}

void profile_reset(struct profile *profile, const char *event)
{
    struct profile fresh = {.event = string_copy(event)}; /* event may be the profile's own. */
    ARRAY_PUSH(fresh.nodes, (struct profile_node){0});
    profile_deinit(profile);
    *profile = fresh;
}

uint32_t profile_intern_function(struct profile *profile, const char *name, const char *module)
{
    struct profile_function function = {names_intern(&profile->names, name),
                                        names_intern(&profile->modules, module)};
    uint64_t *slot = map_slot(&profile->function_numbers, MAP_KEY(function.name, function.module));
    if (*slot == 0) {
        ARRAY_PUSH(profile->functions, function);
        *slot = profile->functions.count;
    }
    return (uint32_t)(*slot - 1);
}

bool profile_is_clock(const struct profile *profile)
{
    return profile->event && event_is_time(event_type_of(profile->event));
}

double profile_cores(const struct profile *profile, struct cost cost)
{
    return profile->seconds > 0 ? (double)cost.weight / NS_PER_S / profile->seconds : 0;
}

double profile_percent(const struct profile *profile, struct cost cost)
{
    return profile->total.weight ? 100.0 * (double)cost.weight / (double)profile->total.weight : 0;
}

uint32_t *profile_match_nodes(const struct profile *profile, const uint32_t *keys)
{
    uint32_t *firsts = NEW_ARRAY(uint32_t, profile->nodes.count);
    SCOPED(map) children = {0};
    for (uint32_t i = 1; i < profile->nodes.count; i++) {
        const struct profile_node *node = &profile->nodes.items[i];
        uint64_t *first = map_slot(&children, MAP_KEY(firsts[node->parent], keys[node->site]));
        firsts[i] = (uint32_t)(*first = *first ?: i);
    }
    return firsts;
}

void profile_list_frames(const struct profile *profile, uint32_t stack,
                         struct profile_frames *frames)
{
    for (frames->sites.count = 0; stack; stack = profile->nodes.items[stack].parent)
        ARRAY_PUSH(frames->sites, profile->nodes.items[stack].site);
}

void profile_frames_deinit(struct profile_frames *frames)
{
    ARRAY_FREE(frames->sites);
}
