#include "collector/unwind/skid.h"

#define APART UINT64_MAX

/* How far the frame is from being in ip's function: 0 if it is known to be, APART if it is known
 * not to be, and otherwise, in a binary that does not give function bounds, the bytes between. */
static uint64_t separation(struct rule_cache *cache, uint32_t ip, const struct trace_frame *frame)
{
    const struct location *a = rule_cache_address(cache, ip);
    const struct location *b = rule_cache_address(cache, frame->address);
    if (a->binary != b->binary)
        return APART;
    uint64_t start = rule_cache_site(cache, ip, false)->function_start;
    if (start != rule_cache_site(cache, frame->address, frame->is_return)->function_start)
        return APART;
    return start != SITE_NO_OFFSET ? 0 : MAX(a->offset, b->offset) - MIN(a->offset, b->offset);
}

/* Whether the instruction before address is a direct call to ip's function. */
static bool calls(struct rule_cache *cache, uint32_t address, uint32_t ip)
{
    uint64_t start = rule_cache_site(cache, ip, false)->function_start;
    return start != SITE_NO_OFFSET &&
           rule_cache_address(cache, address)->binary == rule_cache_address(cache, ip)->binary &&
           rule_cache_site(cache, address, true)->call_target == start;
}

/* Puts ip in place of the innermost frames. */
static void replace_innermost(struct trace *trace, size_t count, uint32_t ip)
{
    size_t kept = trace->frames.count - count;
    ARRAY_RESERVE(trace->frames, kept + 1);
    memmove(trace->frames.items + 1, trace->frames.items + count,
            kept * sizeof(struct trace_frame));
    trace->frames.items[0] = (struct trace_frame){.address = ip};
    trace->frames.count = kept + 1;
}

bool skid_attach_leaf(struct rule_cache *cache, uint32_t ip, struct trace *trace)
{
    struct trace_frame *frames = trace->frames.items;
    size_t depth = trace->frames.count;
    if (depth == 0) {
        trace_push(trace, ip, false);
        return true;
    }
    if (frames[0].address == ip)
        return true;
    uint64_t from_head = separation(cache, ip, &frames[0]);
    uint64_t from_caller = depth > 1 && from_head > 0 ? separation(cache, ip, &frames[1]) : APART;
    size_t replaced = depth;
    bool attached = true;
    if (from_caller < from_head) {
        replaced = 2; /* The skid crossed a call. */
    } else if (from_head != APART || (depth > 1 && calls(cache, frames[1].address, ip))) {
        replaced = 1; /* One function; or a tail call, or a callee that has no frame yet. */
    } else if (calls(cache, frames[0].address, ip)) {
        replaced = 0; /* The skid crossed the return, and ended right there. */
        frames[0].is_return = true;
    } else {
        attached = false;
    }
    replace_innermost(trace, replaced, ip);
    return attached;
}

void skid_check_first_step(struct rule_cache *cache, const struct decoded_sample *sample,
                           struct trace *trace, size_t leaf_index)
{
    bool sound;
    if (trace->frames.count > leaf_index + 1) {
        const struct trace_frame *caller = &trace->frames.items[leaf_index + 1];
        const struct site *site = rule_cache_site(cache, caller->address, caller->is_return);
        sound = site->follows_call != SITE_NO || (site->rule && site->rule->is_signal_frame);
    } else {
        sound = trace->ending == ENDING_COMPLETE || trace->ending == ENDING_NO_BINARY ||
                trace->ending == ENDING_NO_UNWIND_INFO ||
                (trace->ending == ENDING_TRUNCATED && sample->copy_bytes > 0);
    }
    if (!sound) {
        trace->frames.count = leaf_index + 1;
        trace->ending = ENDING_BAD_DATA;
    }
}
