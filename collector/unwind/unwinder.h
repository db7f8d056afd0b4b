/* Unwinds a sample's user stack from its registers and stack copy, and reports why it stopped. */
#pragma once
#include "collector/unwind/rule_cache.h"

struct trace_frame {
    uint64_t sp;      /* The stack pointer, or 0 if the frame did not come from the unwinder. */
    uint32_t address; /* An index into the batch's address table, or NOT_CODE if it has none. */
    bool is_return;
    bool is_unverified; /* A step on the way from the leaf to here may have skipped a caller. */
};

/* The stack of one sample, leaf first. */
struct trace {
    ARRAY(struct trace_frame) frames;
    /* The bounds of the last frame that the unwinder reached. The CFA is 0 if it is unknown. */
    struct {
        uint64_t sp, cfa;
    } outermost;
    /* The locations of the frames that the frame-pointer walk skipped, in order. The batch's
     * address table does not have them. */
    struct location inferred[4];
    size_t inferred_count;
    /* For each frame, its index in the batch's locations. */
    ARRAY(uint32_t) locations;
    enum wire_method method;
    enum stack_ending ending;
    /* unwinder_run sets this if a step may have skipped a caller. The stack is then never complete,
     * however it is continued. */
    bool has_unverified_step;
};

static inline void trace_push(struct trace *trace, uint32_t address, bool is_return)
{
    ARRAY_PUSH(trace->frames, (struct trace_frame){.address = address, .is_return = is_return});
}

/* Appends one or more frames, from sample->user_pc outwards, and sets the trace's ending. */
void unwinder_run(struct rule_cache *cache, const struct decoded_sample *sample,
                  struct trace *trace);
/* Does the same where sample->user_pc is a return address. */
void unwinder_resume(struct rule_cache *cache, const struct decoded_sample *sample,
                     struct trace *trace);
