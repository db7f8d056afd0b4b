/* Builds a profile from the frames, stacks and costs that a source reads from its database.
 *
 * The builder decides what functions and modules are called, and it drops the stacks that fail
 * --focus or --ignore. It then hides the frames that --frames does not ask for, and drops the
 * stacks that do not show the function request->function. A source uses it in three stages:
 *
 *  1. Once for each location, it calls builder_function and builder_add_frame for every frame.
 *  2. For each stack, it calls builder_begin_stack, builder_push for every location, and
 *     builder_end_stack.
 *  3. If the profile is grouped or has no stacks, it calls builder_add_cost for all samples.
 *
 * Thinned rows also have a variance, which builder_row_variance gives for each row. In stage 2 the
 * source passes each stack's sum to builder_add_stack_variance, and in stage 3 it calls
 * builder_add_variance after builder_add_cost. Rows that are not thinned need none of this.
 *
 * A stack shares tree nodes only with the stack that came just before it. Any order is correct, but
 * the tree is much smaller if the stacks are sorted by their ending and then from their outermost
 * location inwards. Use a builder from one thread at a time. */
#pragma once
#include "collector/profile/grouping.h"
#include "collector/profile/profile.h"

#define BUILDER_MAX_LOCATION_FRAMES 256 /* The most frames that one location may have. */

/* A binary, as the stores describe it. The strings are borrowed. */
struct module {
    enum code_kind kind;
    const char *name;
    const char *build_id; /* In hex. It is ignored unless the kind has CODE_HAS_BUILD_ID. */
};

/* The frames at one code location, inlined calls included. The caller zeroes it before first
 * use. */
struct built_location {
    uint32_t frame;       /* The innermost (usually only) frame, as an index in profile->frames. */
    uint32_t first_outer; /* Where the other frames start in builder->outer_frames. */
    uint16_t depth;       /* The number of frames. */
    uint16_t matches;     /* The bitwise OR of `matches` over the functions of its frames. */
};

/* The locations of a stack, outermost first. */
typedef ARRAY(struct built_level {
    struct built_location location;
    uint32_t matches, frames; /* Accumulated over this level and all levels before it. */
}) built_path;

/* Set `request` and `profile`, and leave everything else zeroed. */
struct builder {
    const struct profile_request *request;
    struct profile *profile;
    struct grouping grouping; /* The keys of request->group_by. profile_load_run sets them. */

    /* The builder's notes on each function, at the same index as in profile->functions. */
    ARRAY(struct built_function {
        /* The function's index in profile->frames plus one (0 if none), when not inlined and
         * inlined. */
        uint32_t frames[2];
        uint32_t leaf_stack; /* With PROFILE_LEAVES, the node of all stacks with this leaf. */
        /* A bit each for matching --focus, --ignore and request->function, for having a
         * language, and for having been read from a runtime. */
        uint16_t matches;
    })
    functions;
    struct map function_numbers; /* Maps what identifies a function to its index plus one. */
    /* With PROFILE_MODULES: the node for each set of modules, and the current stack's set. */
    struct map module_stacks;
    ARRAY(uint64_t) modules;
    ARRAY(uint32_t) outer_frames;
    ARRAY(uint32_t) first_samples; /* For each stack, the index of its first sample plus one. */
    struct map other_samples;      /* Maps a group and a stack to a sample's index plus one. */
    struct map variance_numbers;   /* Does the same for profile->variances, if there are groups. */
    uint64_t last_weight;          /* The weight that builder_add_cost got last. */

    built_path path;       /* The current stack. */
    built_path shown_path; /* The same as it is shown, if frames are hidden or moved. */
    struct built_location no_native_frames; /* Stands for a stack of which nothing is left. */
    /* The nodes that lead from the root, which is not included, to the newest node of the tree. */
    ARRAY(uint32_t) branch;
    size_t levels_in_branch; /* How many leading levels of `path` already have nodes in `branch`. */
};

void builder_deinit(struct builder *builder);

/* Returns whether stacks must be read, either to be shown or to be filtered. */
static inline bool builder_needs_stacks(const struct builder *builder)
{
    const struct profile_request *request = builder->request;
    return request->detail != PROFILE_SUMS || request->function ||
           request->filter->focus.count > 0 || request->filter->ignore.count > 0;
}

static inline bool builder_needs_lines(const struct builder *builder)
{
    return builder->request->detail == PROFILE_LINES;
}

static inline bool builder_is_grouped(const struct builder *builder)
{
    return builder->request->group_by || builder->request->time_steps;
}

static inline bool builder_is_by_program(const struct builder *builder)
{
    return builder->request->group_by && strcmp(builder->request->group_by, GROUP_BY_PROGRAM) == 0;
}

/* Returns the index of the frame's function in profile->functions, which the caller may cache. A
 * frame without a function name is called module+0xOFFSET, where the offset is frame->start. The
 * frame of a runtime's function must have its file, even if no lines are needed. */
uint32_t builder_function(struct builder *builder, const struct module *module,
                          const struct frame *frame);
/* Adds the next frame to a location. The frames come innermost first, and all frames of one
 * location must be added before any frame of the next. */
void builder_add_frame(struct builder *builder, struct built_location *location, uint32_t function,
                       bool is_inlined);
/* Sets the newest frame's file, line and offset. Call it if and only if builder_needs_lines. */
void builder_set_line(struct builder *builder, const struct module *module, uint64_t offset,
                      const struct frame *frame);
/* Adds the frame "[absent]" to a location that is missing from the store. */
void builder_add_absent_frame(struct builder *builder, struct built_location *location);

/* Starts a stack that has the same `shared` outermost locations as the previous stack. */
static inline void builder_begin_stack(struct builder *builder, size_t shared)
{
    builder->path.count = shared;
    builder->levels_in_branch = MIN(builder->levels_in_branch, shared);
}

static inline void built_path_push(built_path *path, const struct built_location *location)
{
    struct built_level level = {*location, location->matches, location->depth};
    if (path->count > 0) {
        level.matches |= path->items[path->count - 1].matches;
        level.frames += path->items[path->count - 1].frames;
    }
    ARRAY_PUSH(*path, level);
}

/* Extends the current stack by one location towards the leaf. */
static inline void builder_push(struct builder *builder, const struct built_location *location)
{
    built_path_push(&builder->path, location);
}

/* Finishes the current stack and returns its call tree node, or 0 if the stack is filtered out.
 * `cost` is the sum of the stack's selected samples. It counts here unless the profile is
 * grouped. */
uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending, struct cost cost);

/* Adds the cost of some selected samples to a group's sums. `stack` is what builder_end_stack
 * returned for their stack, or 0 if the request needs no stacks. */
void builder_add_cost(struct builder *builder, uint32_t group, uint32_t stack, struct cost cost);

/* Returns whether the request tells apart the series of one stratum (collector/model/thinning.h),
 * as --comm and --by pid do. */
static inline bool builder_splits_strata(const struct builder *builder)
{
    return filter_splits_strata(builder->request->filter) || builder->grouping.splits_strata;
}

/* Returns the variance that one thinned row adds to this profile, given its stored variance, and
 * marks the profile as thinned. A heavy stack's rows are stored without variance, because they are
 * exact together. If the request tells them apart, the square of the weight bounds the variance. */
static inline double builder_row_variance(struct builder *builder, uint64_t weight, double variance)
{
    builder->profile->is_thinned = true;
    return variance == 0 && builder_splits_strata(builder) ? (double)weight * (double)weight
                                                           : variance;
}

/* Adds the variance of some thinned rows, directly after their cost has gone to builder_add_cost
 * with the same group and stack. It marks the profile as thinned even if the variance is 0. */
void builder_add_variance(struct builder *builder, uint32_t group, uint32_t stack, double variance);

/* Adds the summed variance of a stack's thinned rows. Call it directly after builder_end_stack,
 * with the `stack` that this returned, even if that is 0. Like the cost given there, it counts
 * unless the profile is grouped. */
static inline void builder_add_stack_variance(struct builder *builder, uint32_t stack,
                                              double variance)
{
    if (!builder_is_grouped(builder))
        builder_add_variance(builder, 0, stack, variance);
}

/* Returns the number of the group with this name, and first adds the group if it is new. */
uint32_t builder_group(struct builder *builder, const char *name);
