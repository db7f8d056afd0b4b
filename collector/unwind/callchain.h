/* Merges a sample's ip, callchains, stack copy and LBR into one stack (see docs/callchains.md). */
#pragma once
#include "collector/unwind/unwinder.h"

/* Requests the unwind rules that callchain_merge will probably need for this sample. It skips the
 * return addresses in the stack copy, which rule_cache_request_returns covers for a whole batch. */
void callchain_request_sites(struct rule_cache *cache, const struct sampled_event *event,
                             const struct decoded_sample *sample);

/* Replaces the contents of `trace` with the sample's stack, which has at least one frame. */
void callchain_merge(struct rule_cache *cache, const struct sampled_event *event,
                     const struct decoded_sample *sample, struct trace *trace);
