/* Fills a profile as its request asks, from the frames, stacks and sums that a source reads. It
 * judges stacks by focus, ignore and the request's function. One thread at a time.
 *
 * A stack shares its outer nodes with the one before, so a source should give them sorted. */
#pragma once
#include "collector/profile/profile.h"

struct stored_function {
    const char *name, *module, *build_id; /* "" where unknown. */
    enum frame_category kind;
    bool is_unnamed;
};

struct stored_frame {
    uint32_t function; /* From builder_function. */
    bool is_inlined;
    /* These count only with PROFILE_LINES. */
    const char *file, *build_id;
    uint64_t address;
    uint32_t line;
};

/* What a source keeps for each location, starting from zeroes. */
struct built_location {
    uint32_t site;        /* The innermost; most locations have no other. */
    uint32_t first_outer; /* In outer_sites. */
    uint16_t depth;       /* 0 until it has a frame. */
    uint16_t marks;       /* Over all its functions. */
};

/* Set the first two members and zero the rest. */
struct builder {
    const struct profile_request *request;
    struct profile *profile;

    ARRAY(struct built_function {
        uint32_t sites[2]; /* Plus one, by is_inlined. Unused with PROFILE_LINES. */
        uint32_t leaf_stack;
        uint16_t marks;
    })
    functions;
    ARRAY(uint32_t) outer_sites;
    ARRAY(uint32_t) first_samples; /* Plus one, by stack. */
    struct map other_samples;      /* By group and stack. */

    /* The stack in the making, outermost first. Marks and frames add up along it. */
    ARRAY(struct built_level {
        struct built_location location;
        uint32_t marks, frames;
    })
    path;
    size_t settled;         /* So many levels of the path are in branch. */
    ARRAY(uint32_t) branch; /* From below the root to the newest node. */
};

void builder_deinit(struct builder *builder);

/* Whether the request cannot be answered from sums by group alone. */
bool builder_needs_stacks(const struct profile_request *request);

uint32_t builder_function(struct builder *builder, const struct stored_function *function);
/* Gives a location its next frame, innermost first, before another location gets any. */
void builder_add_frame(struct builder *builder, struct built_location *location,
                       const struct stored_frame *frame);

/* Starts a stack from so many outer locations of the one before. */
static inline void builder_begin_stack(struct builder *builder, size_t shared)
{
    builder->path.count = shared;
    builder->settled = MIN(builder->settled, shared);
}

/* Extends it towards the leaf. */
static inline void builder_push(struct builder *builder, const struct built_location *location)
{
    struct built_level level = {*location, location->marks, location->depth};
    if (builder->path.count > 0) {
        level.marks |= builder->path.items[builder->path.count - 1].marks;
        level.frames += builder->path.items[builder->path.count - 1].frames;
    }
    ARRAY_PUSH(builder->path, level);
}

/* Returns the stack, or 0 if it is not kept. */
uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending);

/* Counts selected samples. stack is from builder_end_stack, or 0 if no stacks are needed. */
void builder_add_cost(struct builder *builder, uint32_t group, uint32_t stack, struct cost cost);

/* Returns the number of the group with this name, adding it if it is new. */
uint32_t builder_group(struct builder *builder, const char *name);
