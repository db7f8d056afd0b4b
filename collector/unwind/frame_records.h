/* Continues an unwound stack beyond the stack copy, along the kernel's frame-pointer walk. */
#pragma once
#include "collector/unwind/unwinder.h"

/* Appends the callers that frame pointers lead to, as far as each step can be verified, and updates
 * the ending. The trace's frames from `leaf_index` on must be the result of unwinder_run. The new
 * frames have no stack pointer. */
void frame_records_extend(struct rule_cache *cache, const struct decoded_sample *sample,
                          size_t leaf_index, struct trace *trace);
