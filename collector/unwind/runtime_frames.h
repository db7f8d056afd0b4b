/* Puts a runtime's frames in their place among the native frames of a sample. */
#pragma once
#include "collector/unwind/unwinder.h"

enum {
    PLACEMENT_IDLE_SITES = 1024
};

/* The result for the latest sample, and what earlier ones have shown. It starts as zeroes. */
struct placement {
    /* The runtime's stack, split after each boundary, leaf first. */
    ARRAY(struct frame_group {
        uint32_t end;   /* The index of the first item after the group. */
        uint32_t place; /* The index of the native frame that the group goes just inside of. The
                         * number of native frames stands for the outer end. It never goes down. */
        uint8_t loop;   /* Which of the sample's loop functions runs the group, if that is known. */
    })
    groups;
    /* The native frames that are in one of those functions, leaf first. */
    ARRAY(struct loop_call {
        uint32_t frame;
        uint8_t loop;
    })
    calls;
    /* The addresses at which a whole stack has shown a call of a loop without a group, by a hash.
     */
    struct idle_site {
        uint64_t hash;
        bool is_also_busy; /* Another whole stack has shown a call there with a group. */
    } idle_sites[PLACEMENT_IDLE_SITES];
};

void placement_deinit(struct placement *placement);

/* Fetches what runtime_frames_place will need to know about the sample's boundaries. */
void runtime_frames_fetch(struct rule_cache *cache, const struct decoded_sample *sample);

/* Fills placement->groups for a trace whose locations are in `batch`. Returns false if the trace is
 * stitched, and the boundaries show that the stitch is wrong. */
bool runtime_frames_place(struct placement *placement, struct rule_cache *cache,
                          const struct sample_batch *batch, const struct decoded_sample *sample,
                          const struct trace *trace);
