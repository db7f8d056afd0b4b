/* Builds a flame graph from a profile's heaviest nodes, and writes it as JSON or as SVG. The caller
 * checks the stream for write errors with ferror. */
#pragma once
#include <stdio.h>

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
    size_t max_nodes;
    /* The names on a path down from the root. Only nodes on or below this path are kept. */
    const char *const *zoom;
    size_t zoom_depth;
};

/* The nodes are in preorder, and siblings are sorted by name. If a node's total is more than its
 * self weight plus its children's totals, the difference belongs to children that were not kept. */
struct flame {
    ARRAY(struct flame_node {
        const char *name, *module; /* Borrowed from the profiles, as `file` is. */
        enum flame_kind kind;
        enum language language;
        /* The source file of a runtime's function, or "". A comparison leaves out directories. */
        const char *file;
        uint32_t key;    /* Nodes that show the same function have the same number. */
        bool is_inlined; /* The function was inlined in most of the node's weight. */
        uint32_t depth;  /* 0 for the root. */
        struct cost total;
        uint64_t self_weight;
        uint64_t stitched_weight;       /* The weight of stacks completed from another sample. */
        struct cost base;               /* The total in the base profile. */
        double variance, base_variance; /* Summed over the thinned rows in `total` and `base`. */
    })
    nodes;
};

/* `base` is a profile to compare with, or NULL. The root exists even if there are no samples.
 * Declare the result AUTO_FREE. */
struct flame flame_build(const struct profile *profile, const struct profile *base,
                         struct flame_settings settings);

/* Writes the JSON that the web page reads; docs/http.md has the format. */
void flame_json_write(const struct profile *profile, const struct profile *base,
                      struct flame_settings settings, FILE *out);
/* Writes one self-contained SVG file. */
void svg_write(const struct profile *profile, bool is_inverted, FILE *out);
