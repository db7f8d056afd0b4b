/* A profile as a tree of calls, cut down to its heaviest nodes. One thread at a time. */
#pragma once
#include "collector/profile/profile.h"

enum flame_kind {
    FLAME_USER = FRAME_USER,
    FLAME_KERNEL = FRAME_KERNEL,
    FLAME_JIT = FRAME_JIT,
    FLAME_ALL,        /* The root. */
    FLAME_INCOMPLETE, /* Stands for the missing outer part of a stack, as in "[truncated]". */
};

struct flame_settings {
    bool is_inverted; /* Leaves are the root's children. */
    size_t max_nodes;
    /* Names from below the root. The nodes are spent on this path and on what lies beneath it. */
    const char *const *zoom;
    size_t zoom_depth;
};

/* Nodes are in preorder, with siblings by name. What a node's children and self leave of its total
 * was cut. */
struct flame {
    ARRAY(struct flame_node {
        const char *name, *module; /* Borrowed from the profiles. */
        enum flame_kind kind;
        bool is_inlined; /* In most of its weight. */
        uint32_t depth;  /* 0 for the root. */
        struct cost total;
        uint64_t self_weight;
        uint64_t stitched_weight; /* Of the total, in stitched stacks. */
        struct cost base;         /* The total in the base profile. */
    })
    nodes;
};

/* Fills an empty flame. base may be NULL. The root is there even without samples. */
void flame_build(struct flame *flame, const struct profile *profile, const struct profile *base,
                 struct flame_settings settings);
void flame_deinit(struct flame *flame);
