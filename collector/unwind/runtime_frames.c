#include "collector/unwind/runtime_frames.h"

static bool runs(struct rule_cache *cache, const struct trace *trace, size_t index,
                 const struct runtime_item *boundary)
{
    const struct trace_frame *frame = &trace->frames.items[index];
    if (boundary->kind == WIRE_ITEM_AT_STACK) {
        uint64_t caller_sp = index + 1 < trace->frames.count ? frame[1].sp : 0;
        return frame->sp && frame->sp <= boundary->stack_addr && boundary->stack_addr < caller_sp;
    }
    if (boundary->kind != WIRE_ITEM_AT_FUNCTION || frame->address == NOT_CODE)
        return false;
    const struct location *loop = &cache->addresses[boundary->address];
    return cache->addresses[frame->address].binary == loop->binary &&
           rule_cache_site(cache, frame->address, frame->is_return)->function_start == loop->offset;
}

void runtime_frames_place(struct rule_cache *cache, const struct decoded_sample *sample,
                          const struct trace *trace, uint32_t *places)
{
    size_t native = 0, first = 0;
    for (size_t i = 0; i < sample->runtime_depth; i++) {
        places[i] = (uint32_t)trace->locations.count;
        if (sample->runtime_stack[i].kind == WIRE_ITEM_FRAME)
            continue;
        size_t found = native;
        while (found < trace->frames.count && !runs(cache, trace, found, &sample->runtime_stack[i]))
            found++;
        if (found == trace->frames.count)
            continue;
        for (; first <= i; first++)
            places[first] = (uint32_t)found;
        native = found + 1;
    }
}
