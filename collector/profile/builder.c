#include "collector/profile/builder.h"

#include <inttypes.h>

/* This bit of `matches` marks the function named by request->function. filter.c has the low
 * bits. */
#define MATCHES_REQUEST (1 << 15)

void builder_deinit(struct builder *builder)
{
    ARRAY_FREE(builder->functions);
    map_deinit(&builder->function_numbers);
    map_deinit(&builder->module_stacks);
    ARRAY_FREE(builder->modules);
    ARRAY_FREE(builder->outer_frames);
    ARRAY_FREE(builder->first_samples);
    map_deinit(&builder->other_samples);
    map_deinit(&builder->variance_numbers);
    ARRAY_FREE(builder->path);
    ARRAY_FREE(builder->branch);
}

static uint32_t add_function(struct builder *builder, const char *name, const char *module,
                             enum frame_category kind, bool is_unnamed)
{
    const struct profile_request *request = builder->request;
    struct profile *profile = builder->profile;
    struct profile_function function = {names_intern(&profile->names, name),
                                        names_intern(&profile->modules, module), kind, is_unnamed};
    uint64_t *slot = map_slot(&builder->function_numbers, MAP_KEY(function.name, function.module));
    if (*slot != 0)
        return (uint32_t)(*slot - 1);
    ARRAY_PUSH(profile->functions, function);
    *slot = profile->functions.count;
    unsigned matches = filter_match_function(request->filter, name);
    if (request->function && strcmp(request->function, name) == 0)
        matches |= MATCHES_REQUEST;
    ARRAY_PUSH(builder->functions, (struct built_function){.matches = (uint16_t)matches});
    return (uint32_t)(*slot - 1);
}

static const char *visible_build_id(const struct module *module)
{
    return code_kind_has(module->kind, CODE_HAS_BUILD_ID) ? module->build_id : "";
}

static const char *module_label(const struct builder *builder, const struct module *module,
                                const struct frame *frame)
{
    return builder->request->modules_by_build_id ? visible_build_id(module)
                                                 : frame_module(frame, module->kind, module->name);
}

uint32_t builder_function(struct builder *builder, const struct module *module,
                          const struct frame *frame)
{
    const char *label = module_label(builder, module, frame);
    enum frame_category kind = code_kind_category(module->kind);
    if (frame->function)
        return add_function(builder, frame->function, label, kind, false);
    if (kind == FRAME_JIT)
        return add_function(builder, module->name, label, kind, true);
    AUTO_FREE char *name = string_format("%s+0x%" PRIx64, module->name, frame->start);
    return add_function(builder, name, label, kind, true);
}

void builder_add_frame(struct builder *builder, struct built_location *location, uint32_t function,
                       bool is_inlined)
{
    uint32_t *known = &builder->functions.items[function].frames[is_inlined];
    if (*known == 0 || builder_needs_lines(builder)) {
        ARRAY_PUSH(builder->profile->frames, (struct profile_frame){function, is_inlined});
        *known = (uint32_t)builder->profile->frames.count;
    }
    uint32_t frame = *known - 1;
    location->matches |= builder->functions.items[function].matches;
    if (location->depth == 0) {
        location->frame = frame;
        location->first_outer = (uint32_t)builder->outer_frames.count;
    } else {
        ARRAY_PUSH(builder->outer_frames, frame);
    }
    location->depth++;
}

void builder_set_line(struct builder *builder, const struct module *module, uint64_t offset,
                      const struct frame *frame)
{
    struct profile *profile = builder->profile;
    struct profile_frame *added = &profile->frames.items[profile->frames.count - 1];
    added->file = names_intern(&profile->files, frame->file ? frame->file : "");
    added->line = frame->line;
    added->build_id = names_intern(&profile->build_ids, visible_build_id(module));
    added->address = code_kind_has(module->kind, CODE_IS_NAMED) ? 0 : offset;
}

void builder_add_absent_frame(struct builder *builder, struct built_location *location)
{
    struct module module = {CODE_UNKNOWN, code_kind_module(CODE_UNKNOWN), ""};
    uint32_t function =
        add_function(builder, "[absent]", module_label(builder, &module, NULL), FRAME_USER, true);
    builder_add_frame(builder, location, function, false);
    if (builder_needs_lines(builder))
        builder_set_line(builder, &module, 0, &(struct frame){0});
}

static struct built_function *function_at(const struct builder *builder, uint32_t frame)
{
    return &builder->functions.items[profile_frame_function(builder->profile, frame)];
}

static uint32_t add_node(struct profile *profile, uint32_t parent, uint32_t frame,
                         enum stack_ending ending)
{
    ARRAY_PUSH(profile->nodes, (struct profile_node){parent, frame, ending});
    return (uint32_t)profile->nodes.count - 1;
}

/* Makes the call tree node at this depth of builder->branch hold `frame`. The node that is there is
 * reused if it matches, which is common because a function's addresses share one frame. */
static inline void grow_branch(struct builder *builder, size_t depth, uint32_t frame,
                               enum stack_ending ending)
{
    struct profile *profile = builder->profile;
    uint32_t *branch = builder->branch.items;
    if (depth < builder->branch.count && profile->nodes.items[branch[depth]].frame == frame)
        return;
    branch[depth] = add_node(profile, depth ? branch[depth - 1] : 0, frame, ending);
    builder->branch.count = depth + 1;
}

/* Adds the current stack's missing nodes to the call tree, and returns the node of its leaf. */
static uint32_t add_path(struct builder *builder, size_t frames, enum stack_ending ending)
{
    const struct profile *profile = builder->profile;
    if (profile->nodes.items[profile->nodes.count - 1].ending != ending) {
        builder->levels_in_branch = 0;
        builder->branch.count = 0;
    }
    ARRAY_RESERVE(builder->branch, frames);
    for (; builder->levels_in_branch < builder->path.count; builder->levels_in_branch++) {
        const struct built_level *level = &builder->path.items[builder->levels_in_branch];
        size_t leaf = level->frames - 1;
        for (size_t i = level->location.depth - 1; i > 0; i--)
            grow_branch(builder, leaf - i,
                        builder->outer_frames.items[level->location.first_outer + i - 1], ending);
        grow_branch(builder, leaf, level->location.frame, ending);
    }
    return builder->branch.items[frames - 1];
}

/* Returns the node of the first stack that had the same modules as the current one. */
static uint32_t add_modules(struct builder *builder, size_t frames)
{
    const struct profile *profile = builder->profile;
    builder->modules.count = 0;
    for (size_t level = builder->path.count; level-- > 0;) {
        uint32_t frame = builder->path.items[level].location.frame;
        const struct profile_function *function =
            &profile->functions.items[profile_frame_function(profile, frame)];
        uint64_t module =
            (uint64_t)function->module << 32 | function->kind << 1 | function->is_unnamed;
        size_t seen = builder->modules.count;
        while (seen > 0 && builder->modules.items[seen - 1] != module)
            seen--;
        if (seen == 0)
            ARRAY_PUSH(builder->modules, module);
    }
    uint64_t *node = map_slot(
        &builder->module_stacks,
        map_key_of_bytes(builder->modules.items, builder->modules.count * sizeof(uint64_t)));
    if (*node == 0)
        *node = add_path(builder, frames, ENDING_UNVERIFIED);
    return (uint32_t)*node;
}

/* Returns the call tree node of the current stack, or 0 if the stack is filtered out. */
static uint32_t add_stack(struct builder *builder, enum stack_ending ending)
{
    const struct profile_request *request = builder->request;
    if (builder->path.count == 0)
        return 0;
    const struct built_level *last = &builder->path.items[builder->path.count - 1];
    if (!filter_accepts_matches(request->filter, last->matches) ||
        (request->function && !(last->matches & MATCHES_REQUEST)))
        return 0;
    if (request->detail == PROFILE_FUNCTIONS || request->detail == PROFILE_LINES)
        return add_path(builder, last->frames, ending < ENDING_COUNT ? ending : ENDING_UNVERIFIED);
    if (request->detail == PROFILE_MODULES)
        return add_modules(builder, last->frames);
    struct built_function *leaf = function_at(builder, last->location.frame);
    if (!leaf->leaf_stack)
        leaf->leaf_stack = add_node(builder->profile, 0, last->location.frame, ENDING_UNVERIFIED);
    return leaf->leaf_stack;
}

uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending, struct cost cost)
{
    uint32_t stack = add_stack(builder, ending);
    if (!builder_is_grouped(builder))
        builder_add_cost(builder, 0, stack, cost);
    return stack;
}

/* Appends a sample without cost to the profile, and returns its index plus one. */
static uint32_t add_sample(struct profile *profile, uint32_t stack, uint32_t group)
{
    ARRAY_PUSH(profile->samples, (struct profile_sample){stack, group});
    return (uint32_t)profile->samples.count;
}

/* Returns the sample to which the cost of this stack in this group is added. */
static struct profile_sample *sample_of(struct builder *builder, uint32_t stack, uint32_t group)
{
    struct profile *profile = builder->profile;
    /* An ungrouped profile gets each stored stack only once, so no lookup is needed. */
    if (!builder_is_grouped(builder)) {
        size_t count = profile->samples.count;
        if (count == 0 || profile->samples.items[count - 1].stack != stack)
            count = add_sample(profile, stack, group);
        return &profile->samples.items[count - 1];
    }
    /* Most stacks occur in only one group, so an array holds the first sample of each stack, and
     * only its samples in other groups go into the slower map. */
    while (builder->first_samples.count <= stack)
        ARRAY_PUSH(builder->first_samples, 0);
    uint32_t *first = &builder->first_samples.items[stack];
    if (*first == 0)
        *first = add_sample(profile, stack, group);
    if (profile->samples.items[*first - 1].group == group)
        return &profile->samples.items[*first - 1];
    uint64_t *other = map_slot(&builder->other_samples, MAP_KEY(group, stack));
    if (*other == 0)
        *other = add_sample(profile, stack, group);
    return &profile->samples.items[*other - 1];
}

static inline bool ends_in_requested_function(const struct builder *builder, uint32_t stack)
{
    return builder->request->function &&
           (function_at(builder, builder->profile->nodes.items[stack].frame)->matches &
            MATCHES_REQUEST);
}

void builder_add_cost(struct builder *builder, uint32_t group, uint32_t stack, struct cost cost)
{
    struct profile *profile = builder->profile;
    struct profile_group *sums = &profile->groups.items[group];
    cost_add(&sums->whole, cost);
    builder->last_weight = cost.weight;
    if (!stack && builder_needs_stacks(builder))
        return;
    cost_add(&sums->kept, cost);
    if (ends_in_requested_function(builder, stack))
        cost_add(&sums->self, cost);
    if (builder->request->detail != PROFILE_SUMS)
        cost_add(&sample_of(builder, stack, group)->cost, cost);
}

void builder_add_variance(struct builder *builder, uint32_t group, uint32_t stack, double variance)
{
    struct profile *profile = builder->profile;
    struct variance_sums *sums = &profile->groups.items[group].variance;
    profile->is_thinned = true;
    sums->whole += variance;
    if (builder->last_weight > 0)
        sums->squares_per_weight += variance * variance / (double)builder->last_weight;
    if (variance == 0 || (!stack && builder_needs_stacks(builder)))
        return;
    sums->kept += variance;
    if (ends_in_requested_function(builder, stack))
        sums->self += variance;
    if (builder->request->detail == PROFILE_SUMS)
        return;
    if (builder_is_grouped(builder)) {
        uint64_t *number = map_slot(&builder->variance_numbers, MAP_KEY(group, stack));
        if (*number) {
            profile->variances.items[*number - 1].variance += variance;
            return;
        }
        *number = profile->variances.count + 1;
    }
    ARRAY_PUSH(profile->variances, (struct profile_variance){stack, group, variance});
}

uint32_t builder_group(struct builder *builder, const char *name)
{
    uint32_t group = names_intern(&builder->profile->group_names, name);
    if (group == builder->profile->groups.count)
        ARRAY_PUSH(builder->profile->groups, (struct profile_group){0});
    return group;
}
