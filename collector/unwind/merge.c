#include "collector/unwind/merge.h"

#include "collector/unwind/skid.h"

static uint32_t link_register(const struct decoded_sample *sample)
{
    bool has_one = sample->arch && sample->arch->lr != ARCH_NO_REGISTER;
    return has_one ? sample->registers[sample->arch->lr].address : NOT_CODE;
}

static void expect_head(struct rule_cache *cache, const uint32_t *chain, size_t depth)
{
    for (size_t i = 0; i < MIN(depth, 2); i++)
        rule_cache_expect(cache, chain[i], i > 0);
}

void callchain_expect(struct rule_cache *cache, const struct sampled_event *mode,
                      const struct decoded_sample *sample)
{
    if (mode->method == WIRE_METHOD_NONE)
        return;
    if (mode->flags & WIRE_EVENT_PRECISE) {
        rule_cache_expect(cache, sample->ip, false);
        expect_head(cache, sample->kernel_chain, sample->kernel_depth);
        expect_head(cache, sample->user_chain, sample->user_depth);
    }
    if (mode->method == WIRE_METHOD_FP && link_register(sample) != NOT_CODE)
        expect_head(cache, sample->user_chain, MIN(sample->user_depth, 1));
    if (mode->method != WIRE_METHOD_DWARF || sample->user_pc == NOT_CODE)
        return;
    rule_cache_expect(cache, sample->user_pc, false);
    if (link_register(sample) != NOT_CODE)
        rule_cache_expect(cache, link_register(sample), true);
}

/* A function on arm64 need not save a frame record, and the kernel's walk then skips its caller.
 * The link register has that caller only while the CFI says so; otherwise it is stale. */
static bool lacks_leafs_caller(struct rule_cache *cache, const struct decoded_sample *sample)
{
    uint32_t link = link_register(sample);
    if (link == NOT_CODE || (sample->user_depth > 1 && sample->user_chain[1] == link))
        return false;
    const struct cached_rule *rule = rule_cache_site(cache, sample->user_chain[0], false)->rule;
    return rule && rule->return_address.how == RULE_REGISTER &&
           rule->return_address.base == sample->arch->lr;
}

static void push_user_chain(struct rule_cache *cache, const struct decoded_sample *sample,
                            struct trace *trace)
{
    for (size_t i = 0; i < sample->user_depth; i++) {
        trace_push(trace, sample->user_chain[i], i > 0);
        if (i == 0 && lacks_leafs_caller(cache, sample))
            trace_push(trace, link_register(sample), true);
    }
}

/* Each entry is the address of a call instruction, so it is no return address. */
static void push_lbr(const struct decoded_sample *sample, uint32_t leaf, struct trace *trace)
{
    trace_push(trace, leaf, false);
    for (size_t i = 0; i < sample->branch_count; i++)
        trace_push(trace, sample->branches[i].from, false);
    trace->method = WIRE_METHOD_LBR;
}

static void push_user_frames(struct rule_cache *cache, const struct sampled_event *mode,
                             const struct decoded_sample *sample, bool in_kernel,
                             struct trace *trace)
{
    size_t leaf_index = trace->frames.count;
    if (mode->method == WIRE_METHOD_DWARF && sample->user_pc != NOT_CODE) {
        trace->method = WIRE_METHOD_DWARF;
        unwinder_run(cache, sample, trace);
        /* Registers saved on entry to the kernel agree with each other. */
        if (mode->flags & WIRE_EVENT_PRECISE && !(in_kernel && sample->kernel_depth > 0))
            skid_check_first_step(cache, sample, trace, leaf_index);
    } else if (mode->method == WIRE_METHOD_LBR && sample->flags & WIRE_SAMPLE_USER_CHAIN &&
               (!in_kernel || sample->user_depth > 0)) {
        push_lbr(sample, in_kernel ? sample->user_chain[0] : sample->ip, trace);
    } else {
        push_user_chain(cache, sample, trace);
    }
}

void callchain_merge(struct rule_cache *cache, const struct sampled_event *mode,
                     const struct decoded_sample *sample, struct trace *trace)
{
    trace->frames.count = 0;
    trace->method = mode->method == WIRE_METHOD_NONE ? WIRE_METHOD_NONE : WIRE_METHOD_FP;
    trace->ending = ENDING_UNVERIFIED;
    if (mode->method == WIRE_METHOD_NONE) {
        trace_push(trace, sample->ip, false);
        return;
    }
    bool precise = mode->flags & WIRE_EVENT_PRECISE;
    bool in_kernel = code_kind_has(rule_cache_kind(cache, sample->ip), CODE_IN_KERNEL);
    bool attached = true;

    /* With a precise user ip, kernel frames belong to an entry that came after the event. */
    for (size_t i = 0; i < sample->kernel_depth && (in_kernel || !precise); i++)
        trace_push(trace, sample->kernel_chain[i], i > 0);
    if (in_kernel && (precise || trace->frames.count == 0))
        attached = skid_attach_leaf(cache, sample->ip, trace);

    push_user_frames(cache, mode, sample, in_kernel, trace);
    if (!in_kernel && (precise || trace->frames.count == 0))
        attached = skid_attach_leaf(cache, sample->ip, trace);
    if (!attached)
        trace->ending = ENDING_BAD_DATA;
}
