#include "collector/profile/builder.h"

enum {
    MARK_REQUESTED = 1 << 15, /* Beside the filter's own. */
};

void builder_deinit(struct builder *builder)
{
    ARRAY_FREE(builder->functions);
    ARRAY_FREE(builder->outer_sites);
    ARRAY_FREE(builder->first_samples);
    map_deinit(&builder->other_samples);
    ARRAY_FREE(builder->path);
    ARRAY_FREE(builder->branch);
}

bool builder_needs_stacks(const struct profile_request *request)
{
    return request->detail != PROFILE_SUMS || request->function ||
           filter_narrows_stacks(request->filter);
}

uint32_t builder_function(struct builder *builder, const struct stored_function *function)
{
    const struct profile_request *request = builder->request;
    uint32_t number = profile_intern_function(builder->profile, function->name,
                                              request->modules_by_build_id ? function->build_id
                                                                           : function->module);
    if (number < builder->functions.count)
        return number;
    builder->profile->functions.items[number].kind = function->kind;
    builder->profile->functions.items[number].is_unnamed = function->is_unnamed;
    unsigned marks = filter_mark_function(request->filter, function->name);
    if (request->function && strcmp(request->function, function->name) == 0)
        marks |= MARK_REQUESTED;
    ARRAY_PUSH(builder->functions, (struct built_function){.marks = (uint16_t)marks});
    return number;
}

static uint32_t intern_site(struct builder *builder, const struct stored_frame *frame)
{
    struct profile *profile = builder->profile;
    uint32_t *known = &builder->functions.items[frame->function].sites[frame->is_inlined];
    struct profile_site site = {frame->function, frame->is_inlined};
    if (builder->request->detail == PROFILE_LINES) {
        site.file = names_intern(&profile->files, frame->file);
        site.build_id = names_intern(&profile->build_ids, frame->build_id);
        site.line = frame->line;
        site.address = frame->address;
    } else if (*known) {
        return *known - 1;
    }
    ARRAY_PUSH(profile->sites, site);
    *known = (uint32_t)profile->sites.count;
    return *known - 1;
}

void builder_add_frame(struct builder *builder, struct built_location *location,
                       const struct stored_frame *frame)
{
    uint32_t site = intern_site(builder, frame);
    location->marks |= builder->functions.items[frame->function].marks;
    if (location->depth++ > 0) {
        ARRAY_PUSH(builder->outer_sites, site);
        return;
    }
    location->site = site;
    location->first_outer = (uint32_t)builder->outer_sites.count;
}

static struct built_function *function_at(const struct builder *builder, uint32_t site)
{
    return &builder->functions.items[profile_site_function(builder->profile, site)];
}

static uint32_t add_node(struct profile *profile, uint32_t parent, uint32_t site,
                         enum stack_ending ending)
{
    ARRAY_PUSH(profile->nodes, (struct profile_node){parent, site, ending});
    return (uint32_t)profile->nodes.count - 1;
}

/* Makes the branch have the site at that depth. Different addresses often have the same. */
static inline void grow_branch(struct builder *builder, size_t depth, uint32_t site,
                               enum stack_ending ending)
{
    struct profile *profile = builder->profile;
    uint32_t *branch = builder->branch.items;
    if (depth < builder->branch.count && profile->nodes.items[branch[depth]].site == site)
        return;
    branch[depth] = add_node(profile, depth ? branch[depth - 1] : 0, site, ending);
    builder->branch.count = depth + 1;
}

static uint32_t add_path(struct builder *builder, size_t frames, enum stack_ending ending)
{
    if (builder->profile->nodes.items[builder->profile->nodes.count - 1].ending != ending)
        builder->settled = builder->branch.count = 0;
    ARRAY_RESERVE(builder->branch, frames);
    for (; builder->settled < builder->path.count; builder->settled++) {
        const struct built_level *level = &builder->path.items[builder->settled];
        size_t leaf = level->frames - 1;
        for (size_t i = level->location.depth - 1; i > 0; i--)
            grow_branch(builder, leaf - i,
                        builder->outer_sites.items[level->location.first_outer + i - 1], ending);
        grow_branch(builder, leaf, level->location.site, ending);
    }
    return builder->branch.items[frames - 1];
}

uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending)
{
    const struct profile_request *request = builder->request;
    if (builder->path.count == 0)
        return 0;
    const struct built_level *last = &builder->path.items[builder->path.count - 1];
    if (!filter_accepts_marks(request->filter, last->marks) ||
        (request->function && !(last->marks & MARK_REQUESTED)))
        return 0;
    if (request->detail <= PROFILE_LINES)
        return add_path(builder, last->frames, MIN(ending, ENDING_UNVERIFIED));
    struct built_function *leaf = function_at(builder, last->location.site);
    return leaf->leaf_stack =
               leaf->leaf_stack
                   ?: add_node(builder->profile, 0, last->location.site, ENDING_UNVERIFIED);
}

static uint32_t add_sample(struct profile *profile, uint32_t stack, uint32_t group)
{
    ARRAY_PUSH(profile->samples, (struct profile_sample){stack, group});
    return (uint32_t)profile->samples.count;
}

/* Without groups a source gives each stack once. With them, most stacks occur in one group only,
 * and so need no entry in the map. */
static struct profile_sample *sample_of(struct builder *builder, uint32_t stack, uint32_t group)
{
    struct profile *profile = builder->profile;
    if (!builder->request->group_by && !builder->request->time_steps) {
        size_t count = profile->samples.count;
        bool is_same = count > 0 && profile->samples.items[count - 1].stack == stack;
        count = is_same ? count : add_sample(profile, stack, group);
        return &profile->samples.items[count - 1];
    }
    while (builder->first_samples.count <= stack)
        ARRAY_PUSH(builder->first_samples, 0);
    uint32_t *first = &builder->first_samples.items[stack];
    uint64_t sample = *first = *first ?: add_sample(profile, stack, group);
    if (profile->samples.items[sample - 1].group != group) {
        uint64_t *other = map_slot(&builder->other_samples, MAP_KEY(group, stack));
        sample = *other = *other ?: add_sample(profile, stack, group);
    }
    return &profile->samples.items[sample - 1];
}

void builder_add_cost(struct builder *builder, uint32_t group, uint32_t stack, struct cost cost)
{
    struct profile *profile = builder->profile;
    struct profile_group *sums = &profile->groups.items[group];
    cost_add(&sums->whole, cost);
    if (!stack && builder_needs_stacks(builder->request))
        return;
    cost_add(&sums->kept, cost);
    if (builder->request->function &&
        (function_at(builder, profile->nodes.items[stack].site)->marks & MARK_REQUESTED))
        cost_add(&sums->self, cost);
    if (builder->request->detail != PROFILE_SUMS)
        cost_add(&sample_of(builder, stack, group)->cost, cost);
}

uint32_t builder_group(struct builder *builder, const char *name)
{
    uint32_t group = names_intern(&builder->profile->group_names, name);
    if (group == builder->profile->groups.count)
        ARRAY_PUSH(builder->profile->groups, (struct profile_group){0});
    return group;
}
