/* Fills a profile as its request asks, from the frames, stacks and sums that a source reads. It
 * judges stacks by focus, ignore and the request's function. One thread at a time. */
#pragma once
#include "collector/query/profile.h"

struct stored_frame {
    const char *function, *module, *file, *build_id; /* "" where unknown. */
    uint64_t address;
    uint32_t line;
    enum frame_kind kind;
    bool is_unnamed, is_inlined;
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
        uint32_t sites[2];   /* Plus one, by is_inlined. Unused with PROFILE_LINES. */
        uint32_t leaf_stack; /* Plus one. */
        uint16_t marks;
    })
    functions;
    ARRAY(uint32_t) outer_sites;
    ARRAY(uint32_t) first_samples; /* Plus one, by stack. */
    struct map other_samples;      /* By group and stack. */
    size_t first_frame;            /* Of the stack in the making. */
    unsigned marks;
};

void builder_deinit(struct builder *builder);

/* Whether the request cannot be answered from sums by group alone. */
bool builder_needs_stacks(const struct profile_request *request);

/* Gives a location its next frame, innermost first, before another location gets any. */
void builder_add_frame(struct builder *builder, struct built_location *location,
                       const struct stored_frame *frame);

/* Extends the stack in the making outwards. */
static inline void builder_push(struct builder *builder, const struct built_location *location)
{
    struct profile *profile = builder->profile;
    builder->marks |= location->marks;
    ARRAY_RESERVE(profile->frames, profile->frames.count + location->depth);
    profile->frames.items[profile->frames.count++] = location->site;
    for (uint32_t i = 0; i + 1 < location->depth; i++)
        profile->frames.items[profile->frames.count++] =
            builder->outer_sites.items[location->first_outer + i];
}

/* Returns the stack's number plus one, or 0 if it is not kept. */
uint32_t builder_end_stack(struct builder *builder, enum stack_ending ending);

/* Counts selected samples. stack is from builder_end_stack, or 0 if no stacks are needed. */
void builder_add_cost(struct builder *builder, uint32_t group, uint32_t stack, struct cost cost);

/* Returns the number of the group with this name, adding it if it is new. */
uint32_t builder_group(struct builder *builder, const char *name);
