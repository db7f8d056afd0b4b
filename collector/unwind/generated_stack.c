#include "collector/unwind/generated_stack.h"

#define MAX_FRAMES (2 * WIRE_MAX_CHAIN)

/* Drops the frames from `first` on that the runtime's own replace. Returns whether the native
 * frames that stay lead to the runtime's innermost frame by verified steps. */
static bool enter_runtime(const struct rule_cache *cache, const struct runtime_item *item,
                          size_t first, struct trace *trace)
{
    for (size_t i = first; i < trace->frames.count; i++) {
        const struct trace_frame *frame = &trace->frames.items[i];
        if (frame->address == NOT_CODE) {
            trace->frames.count = i;
            return false;
        }
        bool has_same_pc = frame->address == item->address;
        if (has_same_pc || code_kind_has(rule_cache_kind(cache, frame->address), CODE_IS_JIT) ||
            (frame->sp && frame->sp >= item->stack_addr)) {
            trace->frames.count = i;
            return !frame->is_unverified && (has_same_pc || item->address == NOT_CODE);
        }
    }
    return false;
}

/* A runtime may have searched the stack for its innermost return address, and taken a stale one.
 * Returns whether the unwind tables show that this address lies inside a native frame. */
static bool is_stale_entry(const struct decoded_sample *sample, const struct trace *trace)
{
    const struct runtime_item *item = sample->runtime_stack;
    if (item->address == NOT_CODE || trace->ending != ENDING_TRUNCATED || sample->copy_bytes == 0 ||
        sample->sp + sample->copy_bytes < item->stack_addr)
        return false;
    ARRAY_EACH (frame, trace->frames)
        if (frame->address == item->address)
            return false;
    return true;
}

void generated_stack_extend(struct rule_cache *cache, const struct decoded_batch *batch,
                            const struct decoded_sample *sample, struct decoded_sample *scratch,
                            struct trace *trace)
{
    if (is_stale_entry(sample, trace))
        return;
    bool is_verified = true;
    size_t first_native = 0;
    const struct runtime_item *item = sample->runtime_stack, *end = item + sample->runtime_depth;
    for (; item < end && trace->frames.count < MAX_FRAMES; item++) {
        if (item->kind == WIRE_ITEM_ENTER) {
            is_verified &= enter_runtime(cache, item, first_native, trace);
        } else if (item->kind == WIRE_ITEM_LEAVE) {
            first_native = trace->frames.count;
            decoded_batch_read_stretch(batch, sample, item, scratch);
            unwinder_resume(cache, scratch, trace);
        } else if (item->kind == WIRE_ITEM_FRAME) {
            enum code_kind kind = rule_cache_kind(cache, item->address);
            trace_push(trace, item->address, !code_kind_has(kind, CODE_IS_NAMED));
        }
    }
    /* A thread's root is always a native frame. */
    if (item < end || sample->is_runtime_cut || end[-1].kind != WIRE_ITEM_LEAVE)
        trace->ending = ENDING_TRUNCATED;
    else if (trace->ending == ENDING_COMPLETE &&
             (!is_verified || trace->method != WIRE_METHOD_DWARF))
        trace->ending = ENDING_UNVERIFIED;
    if (trace->frames.count == 0)
        trace_push(trace, sample->ip, false);
}
