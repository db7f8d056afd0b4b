#include "collector/profile/builder.h"

#include <inttypes.h>

#include "shared/base/text.h"

/* These bits of `matches` mark the function named by request->function, the functions that have a
 * language, and those of them that were read from a runtime. filter.c has the low bits. */
#define MATCHES_REQUEST (1 << 15)
#define HAS_LANGUAGE (1 << 14)
#define IS_FROM_RUNTIME (1 << 13)

void builder_deinit(struct builder *builder)
{
    grouping_deinit(&builder->grouping);
    ARRAY_FREE(builder->functions);
    map_deinit(&builder->function_numbers);
    map_deinit(&builder->module_stacks);
    ARRAY_FREE(builder->modules);
    ARRAY_FREE(builder->outer_frames);
    ARRAY_FREE(builder->first_samples);
    map_deinit(&builder->other_samples);
    map_deinit(&builder->variance_numbers);
    ARRAY_FREE(builder->path);
    ARRAY_FREE(builder->shown_path);
    ARRAY_FREE(builder->branch);
}

static bool is_in_place(const struct profile *profile, uint32_t function, const char *place)
{
    const char *file = profile_function_file(profile, function);
    if (*place && text_ends_with(file, place)) {
        const char *end = file + strlen(file) - strlen(place);
        if (end == file || end[-1] == '/')
            return true;
    }
    const char *language = language_name(profile->functions.items[function].language);
    return strcmp(place, language ?: NATIVE_LANGUAGE) == 0 ||
           strcmp(place, profile_function_module(profile, function)) == 0;
}

/* `function` has every member but its name and its module. */
static uint32_t add_function(struct builder *builder, const char *name, const char *module,
                             struct profile_function function)
{
    const struct profile_request *request = builder->request;
    struct profile *profile = builder->profile;
    function.name = names_intern(&profile->names, name);
    function.module = names_intern(&profile->modules, module);
    uint64_t *slot = map_slot(&builder->function_numbers,
                              MAP_KEY((uint64_t)function.file << 32 | function.name,
                                      (uint64_t)function.language << 32 | function.module));
    if (*slot != 0) {
        /* Overloads share a function but not a symbol, and no symbol is better than a wrong one. */
        if (profile->functions.items[*slot - 1].symbol != function.symbol)
            profile->functions.items[*slot - 1].symbol = 0;
        return (uint32_t)(*slot - 1);
    }
    ARRAY_PUSH(profile->functions, function);
    *slot = profile->functions.count;
    unsigned matches = filter_match_function(request->filter, name);
    if (request->function && strcmp(request->function, name) == 0 &&
        (!request->place || is_in_place(profile, (uint32_t)(*slot - 1), request->place))) {
        matches |= MATCHES_REQUEST;
        profile->functions.items[*slot - 1].is_requested = true;
    }
    if (function.language != LANGUAGE_NONE) {
        matches |= HAS_LANGUAGE | (function.kind == FRAME_RUNTIME ? IS_FROM_RUNTIME : 0);
        profile->languages |= 1u << function.language;
    }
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
    struct profile_function function = {.kind = code_kind_category(module->kind),
                                        .language = frame->language,
                                        .is_unnamed = !frame->function};
    if (function.kind == FRAME_RUNTIME)
        function.language = code_kind_language(module->kind);
    if (function.language != LANGUAGE_NONE)
        function.file = names_intern(&builder->profile->files, frame->file ?: "");
    if (function.language != LANGUAGE_NONE && frame->symbol && builder_needs_lines(builder))
        function.symbol = names_intern(&builder->profile->symbols, frame->symbol);
    if (frame->function)
        return add_function(builder, frame->function, label, function);
    if (function.kind == FRAME_JIT || function.kind == FRAME_RUNTIME)
        return add_function(builder, module->name, label, function);
    AUTO_FREE char *name = string_format("%s+0x%" PRIx64, module->name, frame->start);
    return add_function(builder, name, label, function);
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
    added->start_line = frame->start_line;
    added->build_id = names_intern(&profile->build_ids, visible_build_id(module));
    added->address = code_kind_has(module->kind, CODE_IS_NAMED) ? 0 : offset;
}

static void add_placeholder(struct builder *builder, struct built_location *location,
                            const char *name)
{
    struct module module = {CODE_UNKNOWN, code_kind_module(CODE_UNKNOWN), ""};
    uint32_t function =
        add_function(builder, name, module_label(builder, &module, NULL),
                     (struct profile_function){.kind = FRAME_USER, .is_unnamed = true});
    builder_add_frame(builder, location, function, false);
    if (builder_needs_lines(builder))
        builder_set_line(builder, &module, 0, &(struct frame){0});
}

void builder_add_absent_frame(struct builder *builder, struct built_location *location)
{
    add_placeholder(builder, location, "[absent]");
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

/* Adds a stack's missing nodes to the call tree, and returns the node of its leaf. */
static uint32_t add_path(struct builder *builder, const built_path *path, enum stack_ending ending)
{
    const struct profile *profile = builder->profile;
    size_t frames = path->items[path->count - 1].frames;
    if (profile->nodes.items[profile->nodes.count - 1].ending != ending) {
        builder->levels_in_branch = 0;
        builder->branch.count = 0;
    }
    ARRAY_RESERVE(builder->branch, frames);
    /* levels_in_branch counts levels of builder->path, so it says nothing about another path. */
    bool is_whole = path == &builder->path;
    for (size_t index = is_whole ? builder->levels_in_branch : 0; index < path->count; index++) {
        const struct built_level *level = &path->items[index];
        size_t leaf = level->frames - 1;
        for (size_t i = level->location.depth - 1; i > 0; i--)
            grow_branch(builder, leaf - i,
                        builder->outer_frames.items[level->location.first_outer + i - 1], ending);
        grow_branch(builder, leaf, level->location.frame, ending);
    }
    builder->levels_in_branch = is_whole ? path->count : 0;
    return builder->branch.items[frames - 1];
}

/* Returns the node of the first stack that had the same modules as this one. */
static uint32_t add_modules(struct builder *builder, const built_path *path)
{
    const struct profile *profile = builder->profile;
    builder->modules.count = 0;
    for (size_t level = path->count; level-- > 0;) {
        uint32_t frame = path->items[level].location.frame;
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
        *node = add_path(builder, path, ENDING_UNVERIFIED);
    return (uint32_t)*node;
}

/* Fills shown_path with the locations of the current stack that --frames asks for. `matches` is
 * that of the whole stack. If a runtime's frames were read, its perf map only repeats them. */
static void hide_frames(struct builder *builder, unsigned matches)
{
    bool shows_runtime = builder->request->filter->frames == SHOW_RUNTIME_FRAMES;
    unsigned mark = shows_runtime && (matches & IS_FROM_RUNTIME) ? IS_FROM_RUNTIME : HAS_LANGUAGE;
    unsigned wanted = shows_runtime ? mark : 0;
    builder->shown_path.count = 0;
    ARRAY_EACH (level, builder->path)
        if ((level->location.matches & mark) == wanted)
            built_path_push(&builder->shown_path, &level->location);
    if (builder->shown_path.count > 0)
        return;
    if (builder->no_native_frames.depth == 0)
        add_placeholder(builder, &builder->no_native_frames, NO_NATIVE_FRAMES);
    built_path_push(&builder->shown_path, &builder->no_native_frames);
}

static bool is_interpreted(const struct builder *builder, const struct built_level *level)
{
    if (!(level->location.matches & IS_FROM_RUNTIME))
        return false;
    const struct profile *profile = builder->profile;
    enum language language =
        profile->functions.items[profile_frame_function(profile, level->location.frame)].language;
    return language != LANGUAGE_JAVA && language != LANGUAGE_JAVASCRIPT;
}

/* An interpreter's frames follow the location of the loop that runs them. But what is inlined into
 * the loop is work that it does for the innermost of those frames, and so belongs after them. Fills
 * shown_path in that order, and returns false instead if the current stack has no such location. */
static bool move_inlined_calls(struct builder *builder)
{
    const struct built_level *level = builder->path.items, *end = level + builder->path.count;
    while (level + 1 < end && !(level->location.depth > 1 && is_interpreted(builder, level + 1)))
        level++;
    if (level + 1 == end)
        return false;
    builder->shown_path.count = 0;
    for (level = builder->path.items; level < end;) {
        struct built_location location = level++->location;
        if (location.depth > 1 && level < end && is_interpreted(builder, level)) {
            location.depth--;
            struct built_location loop = {
                .frame = builder->outer_frames.items[location.first_outer + location.depth - 1],
                .depth = 1};
            built_path_push(&builder->shown_path, &loop);
            for (; level < end && is_interpreted(builder, level); level++)
                built_path_push(&builder->shown_path, &level->location);
        }
        built_path_push(&builder->shown_path, &location);
    }
    return true;
}

/* Returns why the shown part of a stack ends. A runtime's frames are read apart from the
 * native stack, so they can be whole where that is cut. Those that a perf map names are cut with
 * it. */
static enum stack_ending shown_ending(const struct builder *builder, enum stack_ending ending)
{
    const struct profile *profile = builder->profile;
    uint32_t root = profile_frame_function(profile, builder->shown_path.items[0].location.frame);
    const struct profile_function *function = &profile->functions.items[root];
    if (function->kind != FRAME_RUNTIME)
        return ending;
    return profile_is_cut_mark(profile, root) ? ENDING_TRUNCATED : ENDING_COMPLETE;
}

/* Returns the call tree node of the current stack, or 0 if the stack is filtered out. */
static uint32_t add_stack(struct builder *builder, enum stack_ending ending)
{
    const struct profile_request *request = builder->request;
    const built_path *path = &builder->path;
    if (path->count == 0)
        return 0;
    const struct built_level *last = &path->items[path->count - 1];
    if (!filter_accepts_matches(request->filter, last->matches))
        return 0;
    if ((last->matches & HAS_LANGUAGE) && request->filter->frames != SHOW_ALL_FRAMES) {
        hide_frames(builder, last->matches);
        path = &builder->shown_path;
        last = &path->items[path->count - 1];
        ending = shown_ending(builder, ending);
    } else if ((last->matches & IS_FROM_RUNTIME) && move_inlined_calls(builder)) {
        path = &builder->shown_path;
        last = &path->items[path->count - 1];
    }
    if (request->function && !(last->matches & MATCHES_REQUEST))
        return 0;
    if (request->detail == PROFILE_FUNCTIONS || request->detail == PROFILE_LINES)
        return add_path(builder, path, ending < ENDING_COUNT ? ending : ENDING_UNVERIFIED);
    if (request->detail == PROFILE_MODULES)
        return add_modules(builder, path);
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
