#include "collector/query/profile.h"

#include "shared/clock.h"
#include "shared/text.h"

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
    ARRAY_FREE(profile->frames);
    ARRAY_FREE(profile->stacks);
    ARRAY_FREE(profile->samples);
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
    static const char *const clocks[] = {"cpu-clock", "task-clock", "offcpu"};
    for (size_t i = 0; profile->event && i < COUNT_OF(clocks); i++) {
        const char *rest = text_after(profile->event, clocks[i]);
        if (rest && (*rest == '\0' || *rest == ':' || *rest == '/'))
            return true;
    }
    return false;
}

double profile_cores(const struct profile *profile, struct cost cost)
{
    return profile->seconds > 0 ? (double)cost.weight / NS_PER_S / profile->seconds : 0;
}

double profile_percent(const struct profile *profile, struct cost cost)
{
    return profile->total.weight ? 100.0 * (double)cost.weight / (double)profile->total.weight : 0;
}

void profile_merge_stacks(struct profile *profile, const uint32_t *keys)
{
    SCOPED(map) positions = {0};
    AUTO_FREE ARRAY(uint32_t) identity = {0};
    size_t kept = 0;
    ARRAY_EACH (sample, profile->samples) {
        const uint32_t *frames = profile_frames(profile, sample->stack);
        size_t depth = profile->stacks.items[sample->stack].depth;
        identity.count = 0;
        ARRAY_RESERVE(identity, depth + 1);
        ARRAY_PUSH(identity, sample->group);
        for (size_t i = 0; i < depth; i++)
            identity.items[identity.count++] = keys[profile_site_function(profile, frames[i])];
        uint64_t *position = map_slot(
            &positions, map_key_of_bytes(identity.items, identity.count * sizeof(uint32_t)));
        if (*position) {
            cost_add(&profile->samples.items[*position - 1].cost, sample->cost);
        } else {
            profile->samples.items[kept++] = *sample;
            *position = kept;
        }
    }
    profile->samples.count = kept;
}
