/* Joins the frames of a runtime that generates code with the native frames between them.
 *
 * The collector cannot unwind such code, so the agent has walked it. The sample's stack copy
 * reaches only to the innermost generated frame. Each stretch of native frames further out comes
 * with registers and a small stack copy of its own, and is unwound like a sample. schema/wire.md
 * has the format. */
#pragma once
#include "collector/unwind/decoded_batch.h"
#include "collector/unwind/unwinder.h"

static inline bool generated_stack_is_in(const struct decoded_sample *sample)
{
    return sample->runtime_depth > 0 && sample->runtime_stack[0].kind == WIRE_ITEM_ENTER;
}

/* Extends the trace of the sample's own stack copy, and sets its ending. `scratch` is overwritten.
 */
void generated_stack_extend(struct rule_cache *cache, const struct decoded_batch *batch,
                            const struct decoded_sample *sample, struct decoded_sample *scratch,
                            struct trace *trace);
