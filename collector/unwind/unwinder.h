/* Walks a sample's user stack from its registers and stack copy, and says why it stopped. */
#pragma once
#include "collector/unwind/rule_cache.h"

struct trace_frame {
    uint64_t sp; /* The frame's position on the stack; 0 unless the unwinder found it. */
    uint32_t address;
    bool is_return;
};

/* Frames, leaf first. */
struct trace {
    ARRAY(struct trace_frame) frames;
    enum wire_method method;
    enum stack_ending ending;
};

static inline void trace_push(struct trace *trace, uint32_t address, bool is_return)
{
    ARRAY_PUSH(trace->frames, (struct trace_frame){.address = address, .is_return = is_return});
}

/* Appends the frames from sample->user_pc outwards, at least one, and sets the ending. */
void unwinder_run(struct rule_cache *cache, const struct decoded_sample *sample,
                  struct trace *trace);
