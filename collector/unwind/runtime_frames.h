/* Puts a runtime's frames in their place among the native frames of a sample. */
#pragma once
#include "collector/unwind/unwinder.h"

/* For each item of the sample's runtime stack, sets `places` to the index of the native frame that
 * it goes just inside of. The indexes never go down. The number of the trace's locations stands for
 * the outer end of the stack. */
void runtime_frames_place(struct rule_cache *cache, const struct decoded_sample *sample,
                          const struct trace *trace, uint32_t *places);
