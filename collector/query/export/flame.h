/* Builds a flame graph from a profile's heaviest nodes. flame_json.h and svg.h write it. */
#pragma once
#include "collector/profile/profile.h"

enum flame_kind {
    FLAME_USER = FRAME_USER,
    FLAME_KERNEL = FRAME_KERNEL,
    FLAME_JIT = FRAME_JIT,
    FLAME_RUNTIME = FRAME_RUNTIME,
    FLAME_ALL,        /* The root. */
    FLAME_INCOMPLETE, /* A marker such as "[truncated]", for the unknown outer part of a stack. */
};

struct flame_settings {
    bool is_inverted; /* The leaf functions are the root's children. */
    /* Functions of one name in different modules get separate nodes. A comparison ignores this,
     * because a module's name often includes its version. */
    bool splits_modules;
    size_t max_nodes;
    /* After the heaviest nodes, up to this many more are kept, in whole subtrees. That is several
     * times faster than to choose each by its weight. It does not go with `zoom` or `search`. */
    size_t extra_nodes;
    /* If this is set, up to max_nodes more nodes are kept, on the way to those that match. */
    struct pattern *search;
    /* The names on a path down from the root. Only nodes on or below this path are kept. */
    const char *const *zoom;
    size_t zoom_depth;
};

/* The bits that say how a node relates to the search. */
enum {
    FLAME_MATCHES_BENEATH = 1, /* A descendant matches, whether it was kept or not. */
    FLAME_MATCHES_ITSELF = 2,
    FLAME_MATCHES_IN_CUT = 4, /* A child that was not kept matches, or leads to a match. */
};

/* The nodes are in preorder, and siblings are sorted by name. If a node's total is more than its
 * self weight plus its children's totals, the difference belongs to children that were not kept. */
struct flame {
    ARRAY(struct flame_node {
        const char *name, *module; /* Borrowed from the profiles, as `file` is. */
        bool has_other_modules;    /* `module` is only the heaviest of the node's modules. */
        enum flame_kind kind;
        enum language language;
        /* The source file of a runtime's function, or "". A comparison leaves out directories. */
        const char *file;
        uint32_t key;    /* Nodes that show the same function have the same number. */
        bool is_inlined; /* The function was inlined in most of the node's weight. */
        uint32_t depth;  /* 0 for the root. */
        uint32_t rank;   /* How many nodes were kept before it. The heaviest are kept first. */
        unsigned match;  /* FLAME_MATCHES_ bits. */
        struct cost total;
        uint64_t self_weight, base_self_weight;
        uint64_t stitched_weight;       /* The weight of stacks completed from another sample. */
        struct cost base;               /* The total in the base profile. */
        double variance, base_variance; /* Summed over the thinned rows in `total` and `base`. */
    })
    nodes;
    bool is_inverted, is_searched;
    bool is_cut; /* Some nodes were left out. */
    /* The weight of all stacks that match the search, whether their nodes were kept or not. */
    uint64_t matched_weight, base_matched_weight;
};

/* `base` is a profile to compare with, or NULL. The root exists even if there are no samples.
 * Declare the result AUTO_FREE. */
struct flame flame_build(const struct profile *profile, const struct profile *base,
                         struct flame_settings settings);
