#include "collector/query/builder.h"

enum {
    MARK_REQUESTED = 1 << 15, /* Beside the filter's own. */
};

void builder_deinit(struct builder *builder)
{
    ARRAY_FREE(builder->functions);
    ARRAY_FREE(builder->outer_sites);
    ARRAY_FREE(builder->first_samples);
    map_deinit(&builder->other_samples);
}

bool builder_needs_stacks(const struct profile_request *request)
{
    return request->detail != PROFILE_SUMS || request->function ||
           filter_narrows_stacks(request->filter);
}

static uint32_t intern_function(struct builder *builder, const struct stored_frame *frame)
{
    const struct profile_request *request = builder->request;
    uint32_t number =
        profile_intern_function(builder->profile, frame->function,
                                request->modules_by_build_id ? frame->build_id : frame->module);
    if (number < builder->functions.count)
        return number;
    builder->profile->functions.items[number].kind = frame->kind;
    builder->profile->functions.items[number].is_unnamed = frame->is_unnamed;
    unsigned marks = filter_mark_function(request->filter, frame->function);
    if (request->function && strcmp(request->function, frame->function) == 0)
        marks |= MARK_REQUESTED;
    ARRAY_PUSH(builder->functions, (struct built_function){.marks = (uint16_t)marks});
    return number;
}

static uint32_t intern_site(struct builder *builder, uint32_t function,
                            const struct stored_frame *frame)
{
    struct profile *profile = builder->profile;
    uint32_t *known = &builder->functions.items[function].sites[frame->is_inlined];
    struct profile_site site = {function, frame->is_inlined};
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
    uint32_t function = intern_function(builder, frame);
    uint32_t site = intern_site(builder, function, frame);
    location->marks |= builder->functions.items[function].marks;
    if (location->depth++ > 0) {
        ARRAY_PUSH(builder->outer_sites, site);
        return;
    }
    location->site = site;
    location->first_outer = (uint32_t)builder->outer_sites.count;
}

static struct built_function *leaf_at(const struct builder *builder, size_t first_frame)
{
    const struct profile *profile = builder->profile;
    uint32_t leaf = profile_site_function(profile, profile->frames.items[first_frame]);
    return &builder->functions.items[leaf];
}

static uint32_t add_stack(struct builder *builder, size_t depth, enum stack_ending ending)
{
    struct profile *profile = builder->profile;
    ARRAY_PUSH(profile->stacks,
               (struct profile_stack){builder->first_frame, (uint32_t)depth, ending});
    ARRAY_PUSH(builder->first_samples, 0);
    builder->first_frame += depth;
    return (uint32_t)profile->stacks.count;
}

uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending)
{
    const struct profile_request *request = builder->request;
    size_t depth = builder->profile->frames.count - builder->first_frame;
    bool is_kept = depth > 0 && filter_accepts_marks(request->filter, builder->marks) &&
                   (!request->function || (builder->marks & MARK_REQUESTED));
    uint32_t stack = 0;
    if (is_kept && request->detail <= PROFILE_LINES) {
        stack = add_stack(builder, depth, MIN(ending, ENDING_UNVERIFIED));
    } else if (is_kept) {
        struct built_function *leaf = leaf_at(builder, builder->first_frame);
        stack = leaf->leaf_stack = leaf->leaf_stack ?: add_stack(builder, 1, ENDING_UNVERIFIED);
    }
    builder->profile->frames.count = builder->first_frame;
    builder->marks = 0;
    return stack;
}

static uint32_t add_sample(struct profile *profile, uint32_t stack, uint32_t group)
{
    ARRAY_PUSH(profile->samples, (struct profile_sample){stack, group});
    return (uint32_t)profile->samples.count;
}

/* Most stacks occur in one group only, and so need no entry in the map. */
static struct profile_sample *sample_of(struct builder *builder, uint32_t stack, uint32_t group)
{
    struct profile *profile = builder->profile;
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
        (leaf_at(builder, profile->stacks.items[stack - 1].first_frame)->marks & MARK_REQUESTED))
        cost_add(&sums->self, cost);
    if (builder->request->detail != PROFILE_SUMS)
        cost_add(&sample_of(builder, stack - 1, group)->cost, cost);
}

uint32_t builder_group(struct builder *builder, const char *name)
{
    uint32_t group = names_intern(&builder->profile->group_names, name);
    if (group == builder->profile->groups.count)
        ARRAY_PUSH(builder->profile->groups, (struct profile_group){0});
    return group;
}
