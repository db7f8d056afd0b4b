/* A frame record is a saved frame pointer, followed by a return address. The kernel follows the
 * records wherever they lie, so its walk reaches what the stack copy lacks: the goroutine that
 * asked for work on Go's system stack, the code that a signal interrupted, or the outer frames of a
 * deep stack. But it follows the register blindly. It skips a function that has no record, and it
 * reads garbage once a function has used the register for something else.
 *
 * The agent sends only the tail of that walk, so the walk is replayed here, first through the copy
 * and then through the tail. It is used in two phases:
 *
 * 1. `align` takes the walk past the unwound frames. It succeeds if the walk is then known to be at
 *    the address that the frame pointer holds in the last of them.
 * 2. `step` adds one caller at a time. It requires that the unwind rule of the current frame says
 *    whose record comes next, and that the record's return address follows a call.
 *
 * Up to Go 1.20, systemstack and asmcgocall have no record, and in no version has a small leaf. The
 * next record is then that of their caller, which the walk skips. `infer_caller` puts it back. */
#include "collector/unwind/frame_records.h"

struct record_walk {
    struct rule_cache *cache;
    const struct decoded_sample *sample;
    struct trace *trace;
    struct word fp;         /* The address of the next record. */
    uint32_t copy_records;  /* How many records were read from the stack copy. */
    uint32_t tail_position; /* How many were read from the tail. */
    /* The walk may have gone astray, as when the leaf has saved the frame pointer and may have
     * changed it since. A direct call must then confirm the next step. */
    bool is_in_doubt;
};

static bool is_in_copy(const struct record_walk *walk)
{
    return walk->fp.known && sample_copy_holds(walk->sample, walk->fp.value) &&
           sample_copy_holds(walk->sample, walk->fp.value + walk->sample->word_bytes);
}

/* Returns the return address of the next record, or NOT_CODE at the end of the walk. */
static uint32_t peek(const struct record_walk *walk)
{
    const struct decoded_sample *sample = walk->sample;
    /* Each record takes one of the copy's words, so a longer walk is going round in circles. */
    if (walk->fp.address != NOT_CODE || walk->copy_records > sample->word_count)
        return NOT_CODE;
    if (is_in_copy(walk))
        return sample_read(sample, walk->fp.value + sample->word_bytes).address;
    bool has_more =
        sample->flags & WIRE_SAMPLE_CHAIN_TAIL && walk->tail_position < sample->user_depth;
    return has_more ? sample->user_chain[walk->tail_position] : NOT_CODE;
}

static void advance(struct record_walk *walk)
{
    if (is_in_copy(walk)) {
        walk->fp = sample_read(walk->sample, walk->fp.value);
        walk->copy_records++;
    } else {
        walk->tail_position++;
    }
}

static const struct site *site_of(const struct record_walk *walk, const struct trace_frame *frame)
{
    return rule_cache_site(walk->cache, frame->address, frame->is_return);
}

/* Returns how the rule restores the frame pointer, or NULL if it does not. */
static const struct rule_value *saved_fp(const struct cached_rule *rule, const struct arch *arch)
{
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number == arch->fp)
            return &rule->registers[i].value;
    return NULL;
}

/* Returns whether the next record lies in this unwound frame, and leads to its unwound caller. */
static bool is_record_of(const struct record_walk *walk, const struct trace_frame *frame)
{
    uint64_t return_slot = walk->fp.value + walk->sample->word_bytes;
    return is_in_copy(walk) && return_slot >= frame[0].sp && return_slot < frame[1].sp &&
           peek(walk) == frame[1].address;
}

static bool align(struct record_walk *walk, size_t leaf_index)
{
    const struct arch *arch = walk->sample->arch;
    bool is_aligned = true;
    for (size_t i = leaf_index; i + 1 < walk->trace->frames.count; i++) {
        const struct trace_frame *frame = &walk->trace->frames.items[i];
        if (is_record_of(walk, frame)) {
            advance(walk);
            is_aligned = true;
            walk->is_in_doubt = false;
            continue;
        }
        const struct cached_rule *rule = site_of(walk, frame)->rule;
        if (rule && rule->is_signal_frame) {
            /* On x86 a handler starts with the frame pointer of the interrupted code. On arm64 the
             * kernel puts a record in between. */
            if (arch->lr != ARCH_NO_REGISTER && !is_in_copy(walk))
                return false;
            if (arch->lr != ARCH_NO_REGISTER)
                advance(walk);
        } else if (rule && rule->hint.record == FRAME_RECORD_OWN) {
            is_aligned &= !frame->is_return; /* Only a prologue or an epilogue has no record. */
        } else if (!rule || saved_fp(rule, arch)) {
            is_aligned &= !frame->is_return;
            walk->is_in_doubt = true;
        }
    }
    return is_aligned;
}

/* Returns whether the CFI saves the frame pointer and the return address in the form of a record.
 */
static bool saves_record(const struct cached_rule *rule, const struct arch *arch)
{
    const struct rule_value *fp = saved_fp(rule, arch);
    return fp && fp->how == RULE_AT_CFA && rule->return_address.how == RULE_AT_CFA &&
           rule->return_address.offset == fp->offset + arch->word_bytes;
}

/* Returns whether the CFI also says that the frame pointer points to that record. */
static bool points_to_record(const struct cached_rule *rule, const struct arch *arch)
{
    return saves_record(rule, arch) && rule->cfa.how == RULE_REGISTER &&
           rule->cfa.base == arch->fp &&
           (int64_t)rule->cfa.offset == -(int64_t)saved_fp(rule, arch)->offset;
}

static uint32_t binary_of(const struct record_walk *walk, uint32_t address)
{
    return walk->cache->addresses[address].binary;
}

/* Returns whether the next record, which returns to `caller`, is the frame's own. Where the rule
 * leaves that open, the instruction before `caller` must be a direct call to the frame's function.
 */
static bool owns_record(const struct record_walk *walk, const struct trace_frame *frame,
                        uint32_t caller)
{
    const struct arch *arch = walk->sample->arch;
    const struct site *site = site_of(walk, frame);
    const struct cached_rule *rule = site->rule;
    bool is_certain = points_to_record(rule, arch);
    bool is_possible = is_certain || (arch->lr != ARCH_NO_REGISTER && saves_record(rule, arch));
    if (rule->hint.record == FRAME_RECORD_OWN) {
        /* A record on another stack is out of date if Go has moved that stack since the switch. */
        is_certain = frame->is_return && rule->cfa.how != RULE_UNDEFINED;
        is_possible = true;
    }
    if (is_certain && !walk->is_in_doubt)
        return true;
    return is_possible && site->function_start != SITE_NO_OFFSET &&
           binary_of(walk, caller) == binary_of(walk, frame->address) &&
           rule_cache_site(walk->cache, caller, true)->call_target == site->function_start;
}

/* Returns the site of the trace's last frame, or else of the frame that it called, if that site's
 * rule names the one place from which the stack is switched to reach it. Otherwise returns NULL. */
static const struct site *site_with_known_caller(const struct record_walk *walk)
{
    const struct trace_frame *last = &walk->trace->frames.items[walk->trace->frames.count - 1];
    const struct site *site = site_of(walk, last);
    if (site->rule->cfa.how != RULE_UNDEFINED)
        return NULL;
    if (site->rule->hint.caller_return)
        return site;
    if (!last->is_return || last[-1].address == NOT_CODE ||
        binary_of(walk, last[-1].address) != binary_of(walk, last->address))
        return NULL;
    site = site_of(walk, last - 1);
    return site->rule && site->rule->hint.caller_return ? site : NULL;
}

/* Appends the function between the trace's last frame, which has no record, and the return address
 * `outer`. That is the function which the instruction before `outer` calls, and for an indirect
 * call the function that the rules name. Returns false if neither is known, or if they differ. */
static bool infer_caller(struct record_walk *walk, uint32_t outer)
{
    struct trace *trace = walk->trace;
    uint32_t binary = binary_of(walk, trace->frames.items[trace->frames.count - 1].address);
    if (binary != binary_of(walk, outer) || trace->inferred_count == COUNT_OF(trace->inferred))
        return false;
    uint64_t target = rule_cache_site(walk->cache, outer, true)->call_target;
    const struct site *known = site_with_known_caller(walk);
    /* No call is one byte long, so this return address stands for an unknown call in the target. */
    struct location caller = {.offset = target + 1, .binary = binary, .is_return = true};
    if (known && (target == SITE_NO_OFFSET ||
                  target == known->function_start + (uint64_t)known->rule->hint.caller_start)) {
        caller.offset = known->function_start + (uint64_t)known->rule->hint.caller_return;
    } else if (target == SITE_NO_OFFSET || (known && !is_in_copy(walk))) {
        return false;
    }
    trace->inferred[trace->inferred_count++] = caller;
    trace_push(trace, NOT_CODE, true);
    return true;
}

static bool is_outermost(const struct cached_rule *rule)
{
    return rule && rule->return_address.how == RULE_UNDEFINED;
}

/* Returns whether the agent has replaced a word that is no code address. */
static bool is_withheld(const struct record_walk *walk, uint32_t address)
{
    return address != NOT_CODE && rule_cache_kind(walk->cache, address) == CODE_UNKNOWN;
}

/* Appends the caller of the trace's last frame. Returns false if the stack ends there. */
static bool step(struct record_walk *walk)
{
    struct trace *trace = walk->trace;
    struct trace_frame frame = trace->frames.items[trace->frames.count - 1];
    const struct cached_rule *rule = site_of(walk, &frame)->rule;
    if (!rule || is_outermost(rule))
        return false;
    /* Since Go 1.21, crosscall2 has two records, and only the outer one has a return address. */
    if (rule->hint.record == FRAME_RECORD_OWN && is_withheld(walk, peek(walk))) {
        advance(walk);
        walk->is_in_doubt = true;
    }
    uint32_t caller = peek(walk);
    if (is_withheld(walk, caller))
        return false;
    if (caller == NOT_CODE) {
        /* The kernel's walk gave up at a function that has a record, so it has reached its limit.
         */
        if (walk->tail_position > 0 && rule->cfa.how != RULE_UNDEFINED &&
            (rule->hint.record == FRAME_RECORD_OWN || points_to_record(rule, walk->sample->arch)))
            trace->ending = ENDING_TRUNCATED;
        return false;
    }
    bool is_return = !rule->is_signal_frame;
    const struct site *site = rule_cache_site(walk->cache, caller, is_return);
    if (is_return && site->follows_call == TRISTATE_NO && !is_outermost(site->rule) &&
        !(site->rule && site->rule->is_signal_frame))
        return false;
    if (rule->hint.record == FRAME_RECORD_OF_CALLER ? !infer_caller(walk, caller)
                                                    : !owns_record(walk, &frame, caller))
        return false;
    trace_push(trace, caller, is_return);
    advance(walk);
    walk->is_in_doubt = false;
    return true;
}

/* Returns whether the trace's last frame is the root of its stack. Go's scheduler starts afresh on
 * the system stack when a goroutine calls mcall or morestack. The frame pointer may still lead to
 * that goroutine, but another thread may be running it by now. */
static bool is_at_root(const struct record_walk *walk)
{
    const struct trace_frame *last = &walk->trace->frames.items[walk->trace->frames.count - 1];
    const struct cached_rule *rule = site_of(walk, last)->rule;
    return is_outermost(rule) ||
           (rule && rule->hint.record == FRAME_RECORD_STALE && last->is_return);
}

void frame_records_extend(struct rule_cache *cache, const struct decoded_sample *sample,
                          size_t leaf_index, struct trace *trace)
{
    if (trace->ending != ENDING_TRUNCATED && trace->ending != ENDING_OTHER_STACK &&
        trace->ending != ENDING_SCRUBBED)
        return;
    struct record_walk walk = {.cache = cache,
                               .sample = sample,
                               .trace = trace,
                               .fp = sample->registers[sample->arch->fp]};
    if (peek(&walk) != NOT_CODE && !is_at_root(&walk) && align(&walk, leaf_index))
        while (step(&walk))
            ;
    if (is_at_root(&walk))
        trace->ending = trace->has_unverified_step ? ENDING_UNVERIFIED : ENDING_COMPLETE;
}
