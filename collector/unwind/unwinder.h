/* Unwinds a sample's user stack from its registers and its stack copy, and reports why it
 * stopped. */
#pragma once
#include "collector/unwind/rule_cache.h"

struct trace_frame {
    uint64_t sp; /* The frame's stack pointer, or 0 if the frame did not come from the unwinder. */
    /* An index into the batch's address table. */
    uint32_t address;
    bool is_return;
};

/* The stack of one sample, leaf first, before its addresses are turned into the batch's
 * locations. */
struct trace {
    ARRAY(struct trace_frame) frames;
    enum wire_method method;
    enum stack_ending ending;
};

static inline void trace_push(struct trace *trace, uint32_t address, bool is_return)
{
    ARRAY_PUSH(trace->frames, (struct trace_frame){.address = address, .is_return = is_return});
}

/* Appends the frames from sample->user_pc outwards to the trace, and sets its ending. At least one
 * frame is appended. */
void unwinder_run(struct rule_cache *cache, const struct decoded_sample *sample,
                  struct trace *trace);
