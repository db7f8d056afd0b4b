/* A precise sample's ip is from the moment of the event, and its chain from the interrupt a little
 * later. This makes one true stack of the two. */
#pragma once
#include "collector/unwind/unwinder.h"

/* Makes ip the leaf of a trace that holds one context's frames. Returns false, leaving only the
 * leaf, if the chain cannot be shown to lead to it. */
bool skid_attach_leaf(struct rule_cache *cache, uint32_t ip, struct trace *trace);

/* For a trace unwound from registers whose ip may be older than their sp: cuts it to the leaf, with
 * ENDING_BAD_DATA, if its first step does not land after a call although the data would show it. */
void skid_check_first_step(struct rule_cache *cache, const struct decoded_sample *sample,
                           struct trace *trace, size_t leaf_index);
