#include "collector/profile/profile.h"

#include "shared/base/clock.h"
#include "shared/base/text.h"

const char *const profile_method_names[] = {
    [WIRE_METHOD_NONE] = "none",
    [WIRE_METHOD_DWARF] = "dwarf",
    [WIRE_METHOD_FP] = "fp",
    [WIRE_METHOD_LBR] = "lbr",
};

/* Each row has a reason why a stack ends, its name, and whether such a stack lacks outer frames. */
#define ENDINGS(ROW)                                   \
    ROW(ENDING_COMPLETE, "complete", false)            \
    ROW(ENDING_STITCHED, "stitched", false)            \
    ROW(ENDING_TRUNCATED, "truncated", true)           \
    ROW(ENDING_OTHER_STACK, "other_stack", true)       \
    ROW(ENDING_SCRUBBED, "scrubbed", true)             \
    ROW(ENDING_NO_BINARY, "no_binary", true)           \
    ROW(ENDING_NO_UNWIND_INFO, "no_unwind_info", true) \
    ROW(ENDING_BAD_DATA, "bad_data", true)             \
    ROW(ENDING_UNVERIFIED, "unverified", false)
#define ENDING_NAME(ending, name, is_cut) [ending] = (name),
#define ENDING_CUT_MARK(ending, name, is_cut) [ending] = (is_cut) ? "[" name "]" : NULL,

const char *const profile_ending_names[ENDING_COUNT] = {ENDINGS(ENDING_NAME)};
const char *const profile_cut_marks[ENDING_COUNT] = {ENDINGS(ENDING_CUT_MARK)};

void profile_deinit(struct profile *profile)
{
    free(profile->event);
    free(profile->why_empty);
    names_deinit(&profile->names);
    names_deinit(&profile->modules);
    names_deinit(&profile->files);
    names_deinit(&profile->symbols);
    names_deinit(&profile->build_ids);
    names_deinit(&profile->group_names);
    ARRAY_FREE(profile->groups);
    ARRAY_FREE(profile->frames);
    ARRAY_FREE(profile->functions);
    ARRAY_FREE(profile->nodes);
    ARRAY_FREE(profile->samples);
    ARRAY_FREE(profile->variances);
}

void profile_reset(struct profile *profile, const char *event)
{
    /* The event is copied first, because the caller may pass the profile's own string. */
    struct profile fresh = {.event = string_copy(event)};
    ARRAY_PUSH(fresh.nodes, (struct profile_node){0});
    names_intern(&fresh.files, "");
    names_intern(&fresh.symbols, "");
    profile_deinit(profile);
    *profile = fresh;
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

struct map_key profile_function_lasting_key(const struct profile *profile, uint32_t function)
{
    struct map_key name = map_key_of_string(profile_function_name(profile, function));
    enum language language = profile->functions.items[function].language;
    if (language == LANGUAGE_NONE)
        return name;
    struct map_key parts[] = {
        name, map_key_of_string(text_basename(profile_function_file(profile, function))),
        MAP_KEY(0, language)};
    return map_key_of_bytes(parts, sizeof parts);
}

uint32_t *profile_match_nodes(const struct profile *profile, const uint32_t *keys)
{
    uint32_t *firsts = NEW_ARRAY(uint32_t, profile->nodes.count);
    SCOPED(map) children = {0};
    for (uint32_t i = 1; i < profile->nodes.count; i++) {
        const struct profile_node *node = &profile->nodes.items[i];
        uint64_t *first = map_slot(&children, MAP_KEY(firsts[node->parent], keys[node->frame]));
        if (*first == 0)
            *first = i;
        firsts[i] = (uint32_t)*first;
    }
    return firsts;
}

void profile_read_stack(const struct profile *profile, uint32_t stack, struct profile_stack *frames)
{
    frames->frames.count = 0;
    for (; stack; stack = profile->nodes.items[stack].parent)
        ARRAY_PUSH(frames->frames, profile->nodes.items[stack].frame);
}

void profile_stack_deinit(struct profile_stack *frames)
{
    ARRAY_FREE(frames->frames);
}

void subtrees_init(struct subtrees *subtrees, const struct profile *profile)
{
    uint32_t node_count = (uint32_t)profile->nodes.count;
    uint32_t sample_count = (uint32_t)profile->samples.count;
    struct subtree *nodes = NEW_ARRAY(struct subtree, node_count + 1);
    struct running_sum *sums = NEW_ARRAY(struct running_sum, sample_count + 1);
    *subtrees = (struct subtrees){nodes, sums};

    /* This is a counting sort of the samples by node, which uses samples_before as its counter. It
     * first counts the node's own samples, and then the samples up to and including the node.
     * Placing the samples finally lowers it to the number of samples before the node. */
    ARRAY_EACH (sample, profile->samples)
        nodes[sample->stack].samples_before++;
    nodes[node_count].samples_before = sample_count;
    uint32_t samples_through_node = sample_count;
    for (uint32_t node = node_count; node-- > 0;) {
        uint32_t own_samples = nodes[node].samples_before;
        uint32_t end = MAX(nodes[node].end, node + 1);
        nodes[node] = (struct subtree){end, samples_through_node};
        samples_through_node -= own_samples;
        struct subtree *parent = &nodes[profile->nodes.items[node].parent];
        parent->end = MAX(parent->end, end);
    }
    ARRAY_EACH (sample, profile->samples)
        sums[nodes[sample->stack].samples_before--] =
            (struct running_sum){sample->cost.count, sample->cost.weight};
    for (size_t i = 0; i < sample_count; i++) {
        sums[i + 1].count += sums[i].count;
        sums[i + 1].weight += sums[i].weight;
    }
    if (profile->variances.count == 0)
        return;
    subtrees->variance_before = NEW_ARRAY(double, node_count + 1);
    ARRAY_EACH (entry, profile->variances)
        subtrees->variance_before[entry->stack + 1] += entry->variance;
    for (uint32_t node = 0; node < node_count; node++)
        subtrees->variance_before[node + 1] += subtrees->variance_before[node];
}

void subtrees_deinit(struct subtrees *subtrees)
{
    free(subtrees->nodes);
    free(subtrees->sums);
    free(subtrees->variance_before);
}
