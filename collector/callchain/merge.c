#include "collector/callchain/merge.h"

static bool is_kernel(const struct rule_cache *cache, uint32_t address)
{
    enum wire_binary_kind kind = rule_cache_kind(cache, address);
    return kind == WIRE_BINARY_KERNEL || kind == WIRE_BINARY_MODULE ||
           kind == WIRE_BINARY_KERNEL_FUNCTION || kind == WIRE_BINARY_UNKNOWN_KERNEL;
}

void callchain_expect(struct rule_cache *cache, const struct event_mode *mode,
                      const struct sample *sample)
{
    if (mode->method != WIRE_METHOD_DWARF || sample->user_pc == NOT_CODE)
        return;
    rule_cache_expect(cache, sample->user_pc, false);
    for (uint32_t i = 0; i < sample->word_count; i++)
        if (sample->words[i].address != NOT_CODE)
            rule_cache_expect(cache, sample->words[i].address, true);
}

static void push_chain(struct trace *trace, const uint32_t *chain, size_t depth)
{
    for (size_t i = 0; i < depth; i++)
        trace_push(trace, chain[i], i > 0);
}

void callchain_merge(struct rule_cache *cache, const struct event_mode *mode,
                     const struct sample *sample, struct trace *trace)
{
    trace->frames.count = 0;
    trace->method = mode->method == WIRE_METHOD_NONE ? WIRE_METHOD_NONE : WIRE_METHOD_FP;
    trace->ending = ENDING_UNVERIFIED;
    if (mode->method != WIRE_METHOD_NONE) {
        push_chain(trace, sample->kernel_chain, sample->kernel_depth);
        if (sample->kernel_depth == 0 && is_kernel(cache, sample->ip))
            trace_push(trace, sample->ip, false);
        if (mode->method == WIRE_METHOD_DWARF && sample->user_pc != NOT_CODE) {
            trace->method = WIRE_METHOD_DWARF;
            unwinder_run(cache, sample, trace);
        } else {
            push_chain(trace, sample->user_chain, sample->user_depth);
        }
    }
    if (trace->frames.count == 0)
        trace_push(trace, sample->ip, false);
}
