/* The unwinder starts with the sample's user registers, and steps from each frame to its caller. A
 * step uses the first of these that applies:
 *
 * 1. The CFI rule for the frame's address. The rule gives the CFA (canonical frame address, which
 *    is normally the caller's stack pointer), the return address and the saved registers.
 * 2. For a leaf without CFI, the word on top of the stack or in the link register, if that is the
 *    return address of a direct call to the leaf's function.
 * 3. The frame pointer, if it leads to a word that can be a return address.
 *
 * The agent scrubs most words, so any value may be unknown. When a step needs an unknown value, the
 * walk stops and records why, because a short stack is better than a guessed one.
 *
 * The step functions return true if they have moved the walk to the caller. */
#include "collector/unwind/unwinder.h"

#include "collector/unwind/expression.h"

enum {
    MAX_FRAMES = SAMPLE_MAX_SLOTS,
    /* If the start of the leaf's function is unknown, a call counts as a call of that function when
     * its target lies less than this many bytes before the leaf's address. */
    MAX_LEAF_OFFSET_BYTES = 4096,
};

struct walk {
    struct rule_cache *cache;
    struct frame_state state;
    bool is_return;     /* Whether state.pc is a return address. */
    bool sp_is_guessed; /* On arm64, a step without CFI does not reveal the exact stack pointer. */
    enum stack_ending ending;
};

static bool stop(struct walk *walk, enum stack_ending ending)
{
    walk->ending = ending;
    return false;
}

/* Computes the value that a rule describes. For RULE_AT_CFA and RULE_AT_EXPRESSION, the result is
 * the address at which the value was saved. */
static inline struct word evaluate(struct frame_state *state, const struct cached_rule *rule,
                                   const struct rule_value *value)
{
    switch (value->how) {
    case RULE_AT_CFA:
    case RULE_CFA:
        return word_plus(state->cfa, value->offset);
    case RULE_REGISTER:
        return word_plus(frame_state_register(state, value->base), value->offset);
    case RULE_AT_EXPRESSION:
    case RULE_EXPRESSION:
        return expression_evaluate(state, rule->operations + value->first_operation,
                                   value->operation_count);
    default:
        return WORD_UNKNOWN;
    }
}

/* Returns the value that register `number` has in the caller. */
static inline struct word recover_register(struct walk *walk, const struct cached_rule *rule,
                                           const struct rule_value *value, unsigned number)
{
    struct frame_state *state = &walk->state;
    struct word word = evaluate(state, rule, value);
    if (!word.known || (value->how != RULE_AT_CFA && value->how != RULE_AT_EXPRESSION))
        return word;
    /* In an epilogue, the CFI may still point to a slot below the stack pointer, which the function
     * has already popped. The register itself then holds the caller's value. */
    if (!walk->is_return && number < ARCH_REGISTER_COUNT &&
        word.value < state->registers[state->sample->arch->sp].value &&
        !sample_copy_holds(state->sample, word.value))
        return state->registers[number];
    return frame_state_load(state, word.value);
}

/* Returns how the rule restores a register, or NULL if it does not. */
static const struct rule_value *find_register(const struct cached_rule *rule, unsigned number)
{
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number == number)
            return &rule->registers[i].value;
    return NULL;
}

/* Computes the CFA when the stack pointer is only a guess. On arm64 a frame record (the saved frame
 * pointer and link register) may lie anywhere in its frame. But the frame pointer points to this
 * function's own record, and the rule gives the record's offset from the CFA. */
static struct word cfa_from_frame_record(struct frame_state *state, const struct cached_rule *rule)
{
    unsigned fp = state->sample->arch->fp;
    const struct rule_value *saved = find_register(rule, fp);
    state->unknown_reason = ENDING_NO_UNWIND_INFO;
    if (!saved || saved->how != RULE_AT_CFA || !state->registers[fp].known)
        return WORD_UNKNOWN;
    return WORD_NUMBER(state->registers[fp].value - (uint64_t)saved->offset);
}

static bool step_by_rule(struct walk *walk, const struct cached_rule *rule)
{
    struct frame_state *state = &walk->state;
    const struct arch *arch = state->sample->arch;
    if (rule->return_address.how == RULE_UNDEFINED)
        return stop(walk, ENDING_COMPLETE);
    if (rule->cfa.how == RULE_UNDEFINED)
        return stop(walk, ENDING_OTHER_STACK);

    /* The rule for the CFA must not see the CFA of the previous frame. */
    state->cfa = WORD_UNKNOWN;
    if (walk->sp_is_guessed && rule->cfa.base == arch->sp)
        state->cfa = cfa_from_frame_record(state, rule);
    else
        state->cfa = evaluate(state, rule, &rule->cfa);
    /* Two kinds of frame can do without a CFA. A signal frame on an alternate stack has lost the
     * old stack pointer, but still holds the interrupted pc. In longjmp, the CFA is the jump
     * buffer, which may be anywhere, and the stack pointer has a rule of its own. */
    if (!state->cfa.known && !rule->is_signal_frame && !find_register(rule, arch->sp))
        return stop(walk, state->unknown_reason);
    struct word caller = recover_register(walk, rule, &rule->return_address, arch->lr);
    if (!caller.known)
        return stop(walk, state->unknown_reason);
    if (caller.address == NOT_CODE)
        return stop(walk, caller.value == 0 ? ENDING_COMPLETE : ENDING_BAD_DATA);

    struct word restored[RULE_MAX_REGISTERS];
    bool is_plain = walk->is_return && state->cfa.known;
    for (unsigned i = 0; i < rule->register_count; i++) {
        const struct rule_register *saved = &rule->registers[i];
        /* This is a fast path for recover_register's usual case, a register saved on the stack. */
        if (is_plain && saved->value.how == RULE_AT_CFA)
            restored[i] =
                sample_read(state->sample, state->cfa.value + (uint64_t)saved->value.offset);
        else
            restored[i] = recover_register(walk, rule, &saved->value, saved->number);
    }
    uint64_t old_sp = state->registers[arch->sp].value;
    state->registers[arch->sp] = state->cfa;
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number < ARCH_REGISTER_COUNT)
            state->registers[rule->registers[i].number] = restored[i];

    /* The stack pointer must rise with each step, so that a walk cannot loop. It may stay the same
     * only in a frame that has not made a call, and it may go anywhere at a signal frame. */
    struct word sp = state->registers[arch->sp];
    if (sp.known && !rule->is_signal_frame && sp.value < old_sp + walk->is_return)
        return stop(walk, sp.value < state->sample->sp ? ENDING_OTHER_STACK : ENDING_BAD_DATA);
    state->pc = caller;
    walk->is_return = !rule->is_signal_frame;
    walk->sp_is_guessed = false;
    return true;
}

/* Returns whether `word` is the return address of a direct call to the leaf's function. */
static bool calls_leaf(struct walk *walk, const struct site *leaf_site, struct word word)
{
    if (word.address == NOT_CODE)
        return false;
    const struct location *leaf = &walk->cache->addresses[walk->state.pc.address];
    uint64_t target = rule_cache_site(walk->cache, word.address, true)->call_target;
    if (target == SITE_NO_OFFSET || walk->cache->addresses[word.address].binary != leaf->binary)
        return false;
    if (leaf_site->function_start == SITE_NO_OFFSET)
        return leaf->offset - target < MAX_LEAF_OFFSET_BYTES;
    return leaf_site->function_start == target;
}

/* Steps out of a leaf that has neither CFI nor a frame of its own, where following the frame
 * pointer would skip the caller. For any other frame, it leaves the walk unchanged. */
static bool step_from_frameless_leaf(struct walk *walk, const struct site *site)
{
    struct frame_state *state = &walk->state;
    const struct arch *arch = state->sample->arch;
    struct word *sp = &state->registers[arch->sp];
    struct word fp = state->registers[arch->fp];
    bool uses_link = arch->lr != ARCH_NO_REGISTER;
    struct word caller =
        uses_link ? state->registers[arch->lr] : sample_read(state->sample, sp->value);
    if (walk->is_return || !calls_leaf(walk, site, caller))
        return false;
    /* If the frame pointer leads to the same caller, the leaf does have a frame. */
    if (fp.known &&
        sample_read(state->sample, fp.value + arch->word_bytes).address == caller.address)
        return false;
    if (uses_link)
        walk->sp_is_guessed = true;
    else
        sp->value += arch->word_bytes;
    state->pc = caller;
    walk->is_return = true;
    return true;
}

static bool step_by_frame_pointer(struct walk *walk)
{
    struct frame_state *state = &walk->state;
    const struct decoded_sample *sample = state->sample;
    const struct arch *arch = sample->arch;
    struct word fp = state->registers[arch->fp];
    if (!fp.known || fp.address != NOT_CODE || fp.value < state->registers[arch->sp].value)
        return stop(walk, ENDING_NO_UNWIND_INFO);
    uint64_t return_slot = fp.value + arch->word_bytes;
    struct word caller = sample_read(sample, return_slot);
    if (!caller.known && ending_for_failed_read(sample, return_slot) == ENDING_TRUNCATED)
        return stop(walk, ENDING_TRUNCATED);
    if (caller.address == NOT_CODE)
        return stop(walk, ENDING_NO_UNWIND_INFO);
    const struct site *site = rule_cache_site(walk->cache, caller.address, true);
    if (site->follows_call == TRISTATE_NO && !(site->rule && site->rule->is_signal_frame))
        return stop(walk, ENDING_NO_UNWIND_INFO);

    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        state->registers[i] = WORD_UNKNOWN;
    state->registers[arch->fp] = sample_read(sample, fp.value);
    state->registers[arch->sp] = WORD_NUMBER(return_slot + arch->word_bytes);
    state->pc = caller;
    walk->sp_is_guessed = arch->lr != ARCH_NO_REGISTER;
    walk->is_return = true;
    return true;
}

static bool step(struct walk *walk)
{
    const struct frame_state *state = &walk->state;
    const struct site *site = rule_cache_site(walk->cache, state->pc.address, walk->is_return);
    if (!state->registers[state->sample->arch->sp].known)
        return stop(walk, ENDING_OTHER_STACK);
    if (site->rule)
        return step_by_rule(walk, site->rule);
    enum code_kind kind = rule_cache_kind(walk->cache, state->pc.address);
    bool needs_file = code_kind_has(kind, CODE_NEEDS_FILE_TO_UNWIND);
    if (!code_kind_has(kind, CODE_MAY_USE_FRAME_POINTER) || (needs_file && !site->has_binary))
        return stop(walk, ENDING_NO_BINARY);
    return (needs_file && step_from_frameless_leaf(walk, site)) || step_by_frame_pointer(walk);
}

void unwinder_run(struct rule_cache *cache, const struct decoded_sample *sample,
                  struct trace *trace)
{
    if (!sample->arch || !(sample->flags & WIRE_SAMPLE_STACK)) {
        trace_push(trace, sample->user_pc, false);
        trace->ending = sample->arch ? ENDING_BAD_DATA : ENDING_NO_UNWIND_INFO;
        return;
    }
    struct walk walk = {.cache = cache, .state.sample = sample, .ending = ENDING_TRUNCATED};
    struct frame_state *state = &walk.state;
    memcpy(state->registers, sample->registers, sizeof state->registers);
    state->registers[sample->arch->sp] = WORD_NUMBER(sample->sp);
    state->pc = (struct word){cache->addresses[sample->user_pc].offset, sample->user_pc, true};
    size_t limit = trace->frames.count + MAX_FRAMES;
    do {
        uint64_t sp = state->registers[sample->arch->sp].value;
        ARRAY_PUSH(trace->frames, (struct trace_frame){sp, state->pc.address, walk.is_return});
    } while (trace->frames.count < limit && step(&walk));
    trace->ending = walk.ending;
}
