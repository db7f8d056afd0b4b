/* Makes one stack of a sample's sources: kernel frames, then the user frames that its own event
 * asked for. docs/callchains.md gives the rules. */
#pragma once
#include "collector/unwind/unwinder.h"

/* Tells the cache which sites merging this sample is likely to need, but for those in its stack
 * copy: rule_cache_expect_returns covers them for a whole batch. */
void callchain_expect(struct rule_cache *cache, const struct sampled_event *mode,
                      const struct decoded_sample *sample);

/* Replaces the trace with at least one frame. */
void callchain_merge(struct rule_cache *cache, const struct sampled_event *mode,
                     const struct decoded_sample *sample, struct trace *trace);
