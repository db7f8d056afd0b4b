/* A sample says where time went, and so favours slow instructions and long blocks. All instructions
 * of a basic block run equally often, so without branches each gets the block's average. A stack
 * shows which call was under way, but not how often it was made. Stacks therefore only divide the
 * count of an indirect call among its targets, and show that a block without samples did run. */
#include "collector/inspector/child/llvm_counts.h"

/* A sample counts this many times, so that a block's average keeps two decimals. LLVM looks only at
 * the proportions of counts. */
#define SAMPLE_SCALE 100

static bool leaves_function(const struct sampled_function *function,
                            const struct sampled_instruction *source, uint64_t target_addr)
{
    return source->flow == FLOW_CALL ||
           target_addr - function->symbol->start >= function->symbol->size;
}

static void count_branches(struct sampled_code *code, const struct code_profile *profile,
                           llvm_calls *calls)
{
    ARRAY_EACH (counted, profile->branches) {
        struct checked_branch branch = sampled_code_check(code, counted->branch);
        for (struct sampled_instruction *at = branch.target.instruction;
             branch.last && at <= branch.last; at++)
            at->count += counted->count;
        const struct sampled_instruction *source = branch.source.instruction;
        if (code_place_is_entry(branch.target) &&
            (!source || leaves_function(branch.source.function, source, branch.target_addr)))
            ARRAY_PUSH(*calls, (struct llvm_call){source ? source->elf_addr : 0, branch.target_addr,
                                                  counted->count});
    }
}

/* A stack does not say whether its addresses are return addresses or calls. That matters only
 * between two calls, where the first is meant unless it evidently goes elsewhere. */
static struct sampled_instruction *find_call(struct sampled_code *code,
                                             const struct call_count *call, uint64_t callee_addr)
{
    struct code_place before = sampled_code_find(code, call->caller - 1);
    struct sampled_instruction *first = before.instruction;
    bool follows_call = first && first->flow == FLOW_CALL;
    if (follows_call && (!first->target_addr || first->target_addr == callee_addr))
        return first;
    struct code_place at = sampled_code_find(code, call->caller);
    if (at.function && at.instruction != first && at.instruction->flow == FLOW_CALL &&
        (!follows_call || (callee_addr && at.function == before.function)))
        return at.instruction;
    return follows_call ? first : NULL;
}

static uint64_t callee_of(struct sampled_code *code, const struct call_count *call)
{
    struct code_place callee = sampled_code_find(code, call->callee);
    return callee.function ? callee.function->symbol->start : 0;
}

/* `under_calls` maps the address of each call in a stack to the samples under it. */
static void average_blocks(struct sampled_function *function, const struct map *under_calls)
{
    struct sampled_instruction *items = function->instructions.items;
    for (size_t first = 0, end = 0; first < function->instructions.count; first = end) {
        uint64_t samples = 0;
        bool has_run = false;
        do {
            samples += items[end].count;
            has_run |= map_get(under_calls, MAP_KEY(0, items[end].elf_addr)) != 0;
        } while (++end < function->instructions.count && !items[end].starts_block);
        uint64_t average = (samples * SAMPLE_SCALE + (end - first) / 2) / (end - first);
        for (size_t i = first; i < end; i++)
            items[i].count = MAX(average, has_run || samples > 0);
    }
}

static void count_samples(struct sampled_code *code, const struct code_profile *profile,
                          llvm_calls *calls)
{
    ARRAY_EACH (leaf, profile->leaves) {
        struct code_place place = sampled_code_find(code, leaf->offset);
        if (place.instruction)
            place.instruction->count += leaf->count;
    }
    SCOPED(map) under_calls = {0};
    ARRAY_EACH (call, profile->calls) {
        const struct sampled_instruction *source = find_call(code, call, callee_of(code, call));
        if (source)
            *map_slot(&under_calls, MAP_KEY(0, source->elf_addr)) += call->count;
    }
    ARRAY_EACH (function, code->functions) {
        average_blocks(*function, &under_calls);
        ARRAY_EACH (source, (*function)->instructions)
            if (source->count > 0 && source->target_addr && source->flow != FLOW_BRANCH &&
                leaves_function(*function, source, source->target_addr))
                ARRAY_PUSH(*calls, (struct llvm_call){source->elf_addr, source->target_addr,
                                                      source->count});
    }
    ARRAY_EACH (call, profile->calls) {
        uint64_t callee_addr = callee_of(code, call);
        const struct sampled_instruction *source = find_call(code, call, callee_addr);
        if (!source || source->target_addr || !callee_addr)
            continue;
        double share =
            (double)call->count / (double)map_get(&under_calls, MAP_KEY(0, source->elf_addr));
        uint64_t count = (uint64_t)(MIN(share, 1) * (double)(source->count & INT64_MAX));
        ARRAY_PUSH(*calls, (struct llvm_call){source->elf_addr, callee_addr, MAX(count, 1)});
    }
}

void llvm_counts_find(struct sampled_code *code, const struct code_profile *profile,
                      llvm_calls *calls)
{
    if (profile->branches.count > 0)
        count_branches(code, profile, calls);
    else
        count_samples(code, profile, calls);
}
