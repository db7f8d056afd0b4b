/* A sample has up to four sources of frames: its ip, the kernel's callchains, the stack copy and
 * the LBR. A stack is the kernel frames, followed by the user frames from the source that the
 * event's method selects.
 *
 * The first half of this file corrects skid. In a precise sample (PEBS or IBS), the ip was recorded
 * at the event, but the callchain and the stack were recorded at an interrupt slightly later. In
 * between, the thread may have made a call or returned from one. The ip must become the leaf
 * without making up a call that never happened. */
#include "collector/unwind/callchain.h"

#include "collector/unwind/frame_records.h"

#define OTHER_FUNCTION UINT64_MAX

/* Returns 0 if the frame is known to be in the same function as ip, and OTHER_FUNCTION if it is
 * known not to be. If the bounds of the functions are unknown, returns the distance in bytes. */
static uint64_t distance_to_ip(struct rule_cache *cache, uint32_t ip,
                               const struct trace_frame *frame)
{
    if (frame->address == NOT_CODE)
        return OTHER_FUNCTION;
    const struct location *a = &cache->addresses[ip];
    const struct location *b = &cache->addresses[frame->address];
    if (a->binary != b->binary)
        return OTHER_FUNCTION;
    uint64_t start = rule_cache_site(cache, ip, false)->function_start;
    if (start != rule_cache_site(cache, frame->address, frame->is_return)->function_start)
        return OTHER_FUNCTION;
    if (start != SITE_NO_OFFSET)
        return 0;
    return MAX(a->offset, b->offset) - MIN(a->offset, b->offset);
}

/* Returns whether the instruction before `address` is a direct call to ip's function. */
static bool follows_call_to(struct rule_cache *cache, uint32_t address, uint32_t ip)
{
    uint64_t start = rule_cache_site(cache, ip, false)->function_start;
    return start != SITE_NO_OFFSET && address != NOT_CODE &&
           cache->addresses[address].binary == cache->addresses[ip].binary &&
           rule_cache_site(cache, address, true)->call_target == start;
}

/* Replaces the innermost `count` frames with one frame for ip. */
static void replace_innermost(struct trace *trace, size_t count, uint32_t ip)
{
    size_t kept = trace->frames.count - count;
    ARRAY_RESERVE(trace->frames, kept + 1);
    struct trace_frame *frames = trace->frames.items;
    memmove(frames + 1, frames + count, kept * sizeof *frames);
    frames[0] = (struct trace_frame){.address = ip};
    trace->frames.count = kept + 1;
}

/* Makes ip the leaf of a trace that holds only kernel frames or only user frames. If the frames
 * cannot be shown to lead to ip, it replaces all of them with ip and returns false. */
static bool attach_leaf(struct rule_cache *cache, uint32_t ip, struct trace *trace)
{
    struct trace_frame *frames = trace->frames.items;
    size_t depth = trace->frames.count;
    if (depth == 0)
        trace_push(trace, ip, false);
    if (depth == 0 || frames[0].address == ip)
        return true;
    uint64_t leaf_distance = distance_to_ip(cache, ip, &frames[0]);
    uint64_t caller_distance =
        depth > 1 && leaf_distance > 0 ? distance_to_ip(cache, ip, &frames[1]) : OTHER_FUNCTION;
    size_t replaced = depth;
    bool is_attached = true;
    if (caller_distance < leaf_distance) {
        replaced = 2; /* After the event, ip's function called the trace's leaf. */
    } else if (leaf_distance != OTHER_FUNCTION ||
               (depth > 1 && follows_call_to(cache, frames[1].address, ip))) {
        /* The trace's leaf is in ip's function, or the second frame called ip's function. In the
         * second case the leaf was reached by a tail call, or has not set up its frame yet. */
        replaced = 1;
    } else if (follows_call_to(cache, frames[0].address, ip)) {
        replaced = 0; /* ip's function returned, and the interrupt came at its return address. */
        frames[0].is_return = true;
    } else {
        is_attached = false;
    }
    replace_innermost(trace, replaced, ip);
    return is_attached;
}

/* Checks the first unwinding step of a precise sample. The saved program counter may be older than
 * the saved stack pointer, and the unwinder then applies the wrong rule. If the step did not reach
 * a return address, and no missing file or short copy explains that, the trace is cut after its
 * user leaf and ends with ENDING_BAD_DATA. */
static void check_first_step(struct rule_cache *cache, const struct decoded_sample *sample,
                             struct trace *trace, size_t leaf_index)
{
    bool is_plausible;
    if (trace->frames.count > leaf_index + 1) {
        const struct trace_frame *caller = &trace->frames.items[leaf_index + 1];
        const struct site *site = rule_cache_site(cache, caller->address, caller->is_return);
        is_plausible =
            site->follows_call != TRISTATE_NO || (site->rule && site->rule->is_signal_frame);
    } else {
        is_plausible = trace->ending == ENDING_COMPLETE || trace->ending == ENDING_NO_BINARY ||
                       trace->ending == ENDING_NO_UNWIND_INFO ||
                       (trace->ending == ENDING_TRUNCATED && sample->copy_bytes > 0);
    }
    if (!is_plausible) {
        trace->frames.count = leaf_index + 1;
        trace->ending = ENDING_BAD_DATA;
    }
}

/* Returns the link register as an index into the batch's addresses, or NOT_CODE. */
static uint32_t link_register(const struct decoded_sample *sample)
{
    bool has_link_register = sample->arch && sample->arch->lr != ARCH_NO_REGISTER;
    return has_link_register ? sample->registers[sample->arch->lr].address : NOT_CODE;
}

/* Requests the function bounds and unwind rules of a callchain's two innermost frames. */
static void request_innermost(struct rule_cache *cache, const uint32_t *chain, size_t depth)
{
    for (size_t i = 0; i < MIN(depth, 2); i++)
        rule_cache_request(cache, chain[i], i > 0);
}

void callchain_request_sites(struct rule_cache *cache, const struct sampled_event *event,
                             const struct decoded_sample *sample)
{
    if (event->method == WIRE_METHOD_NONE)
        return;
    if (event->flags & WIRE_EVENT_PRECISE) {
        rule_cache_request(cache, sample->ip, false);
        request_innermost(cache, sample->kernel_chain, sample->kernel_depth);
        request_innermost(cache, sample->user_chain, sample->user_depth);
    }
    if (event->method == WIRE_METHOD_FP && link_register(sample) != NOT_CODE)
        request_innermost(cache, sample->user_chain, MIN(sample->user_depth, 1));
    if (event->method != WIRE_METHOD_DWARF || sample->user_pc == NOT_CODE)
        return;
    rule_cache_request(cache, sample->user_pc, false);
    if (link_register(sample) != NOT_CODE)
        rule_cache_request(cache, link_register(sample), true);
}

/* Returns whether the link register holds a caller that is missing from the user callchain. On
 * arm64 a function need not save a frame record, and the kernel's walk then skips its caller. The
 * link register holds that caller only where the CFI says so. Elsewhere its value is stale. */
static bool is_leaf_caller_missing(struct rule_cache *cache, const struct decoded_sample *sample)
{
    uint32_t link = link_register(sample);
    if (link == NOT_CODE || (sample->user_depth > 1 && sample->user_chain[1] == link))
        return false;
    const struct cached_rule *rule = rule_cache_site(cache, sample->user_chain[0], false)->rule;
    return rule && rule->return_address.how == RULE_REGISTER &&
           rule->return_address.base == sample->arch->lr;
}

/* The processor keeps the latest calls in a ring of slots. The newest call is in slot hw_index, and
 * the one that is i steps older in slot hw_index - i. Stitching recognises a call by its slot and
 * its target, as it recognises an unwound frame by its stack pointer. */
static void push_lbr_calls(const struct sampled_event *event, const struct decoded_sample *sample,
                           struct trace *trace)
{
    uint64_t depth = event->lbr_depth;
    bool has_slots = sample->branch_hw_index >= 0 && sample->branch_count <= depth;
    for (size_t i = 0; i < sample->branch_count; i++) {
        /* An LBR entry is the address of the call instruction, and not a return address. */
        struct trace_frame frame = {.address = sample->branches[i].from};
        if (has_slots)
            frame.sp = (uint64_t)sample->branches[i].check * WIRE_MAX_BRANCHES + 1 +
                       ((uint64_t)sample->branch_hw_index + depth - i) % depth;
        ARRAY_PUSH(trace->frames, frame);
    }
}

static void push_user_frames(struct rule_cache *cache, const struct sampled_event *event,
                             const struct decoded_sample *sample, bool in_kernel,
                             struct trace *trace)
{
    size_t leaf_index = trace->frames.count;
    if (event->method == WIRE_METHOD_DWARF && sample->user_pc != NOT_CODE) {
        trace->method = WIRE_METHOD_DWARF;
        unwinder_run(cache, sample, trace);
        /* User registers that were saved on entry to the kernel are consistent, so skip the check.
         */
        if (event->flags & WIRE_EVENT_PRECISE && !(in_kernel && sample->kernel_depth > 0))
            check_first_step(cache, sample, trace, leaf_index);
        frame_records_extend(cache, sample, leaf_index, trace);
    } else if (event->method == WIRE_METHOD_LBR && sample->flags & WIRE_SAMPLE_USER_CHAIN &&
               (!in_kernel || sample->user_depth > 0)) {
        trace->method = WIRE_METHOD_LBR;
        trace_push(trace, in_kernel ? sample->user_chain[0] : sample->ip, false);
        push_lbr_calls(event, sample, trace);
    } else {
        for (size_t i = 0; i < sample->user_depth; i++) {
            trace_push(trace, sample->user_chain[i], i > 0);
            if (i == 0 && is_leaf_caller_missing(cache, sample))
                trace_push(trace, link_register(sample), true);
        }
    }
}

void callchain_merge(struct rule_cache *cache, const struct sampled_event *event,
                     const struct decoded_sample *sample, struct trace *trace)
{
    trace->frames.count = trace->inferred_count = 0;
    trace->method = event->method == WIRE_METHOD_NONE ? WIRE_METHOD_NONE : WIRE_METHOD_FP;
    trace->ending = ENDING_UNVERIFIED;
    if (event->method == WIRE_METHOD_NONE) {
        trace_push(trace, sample->ip, false);
        return;
    }
    bool is_precise = event->flags & WIRE_EVENT_PRECISE;
    bool in_kernel = code_kind_has(rule_cache_kind(cache, sample->ip), CODE_IN_KERNEL);
    bool is_attached = true;

    /* With a precise ip in user code, the kernel frames came after the event and are dropped. */
    for (size_t i = 0; i < sample->kernel_depth && (in_kernel || !is_precise); i++)
        trace_push(trace, sample->kernel_chain[i], i > 0);
    if (in_kernel && (is_precise || trace->frames.count == 0))
        is_attached = attach_leaf(cache, sample->ip, trace);

    push_user_frames(cache, event, sample, in_kernel, trace);
    if (!in_kernel && (is_precise || trace->frames.count == 0))
        is_attached = attach_leaf(cache, sample->ip, trace);
    if (!is_attached)
        trace->ending = ENDING_BAD_DATA;
}
