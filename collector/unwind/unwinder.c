/* The unwinder starts with the sample's user registers, and steps from each frame to its caller. A
 * step uses the first of these that applies:
 *
 * 1. The rule for the frame's address. The rule gives the CFA (canonical frame address, which is
 *    normally the caller's stack pointer), the return address and the saved registers. It comes
 *    from CFI, or else from the instructions, and it must lead to just after a call.
 * 2. If CFI does not lead there, the rule that the instructions give instead.
 * 3. The frame pointer, if it leads to just after a call and record_check does not object.
 *
 * A walk ends as complete only if each of its steps was verified, as docs/unwinding.md defines.
 *
 * The agent scrubs most words, so any value may be unknown. When a step needs an unknown value, the
 * walk stops and records why, because a short stack is better than a guessed one.
 *
 * The step functions return true if they have moved the walk to the caller. */
#include "collector/unwind/unwinder.h"

#include <dwarf.h>

#include "collector/unwind/record_check.h"

enum {
    MAX_FRAMES = SAMPLE_MAX_SLOTS,
    /* A guessed step stands once this many steps by other rules have followed it. */
    CONFIRMING_STEPS = 2,
    MAX_SEARCH_BYTES = 4096,
};

struct walk {
    struct rule_cache *cache;
    struct frame_state state;
    const struct site *site; /* The site of state.pc. */
    bool is_return;          /* Whether state.pc is a return address. */
    bool sp_is_guessed; /* On arm64, a step without CFI does not reveal the exact stack pointer. */
    bool is_unverified; /* Some step may have skipped a caller. */
    size_t depth;       /* The number of frames so far. */
    /* While a guessed step awaits confirmation: the depth before it, and the steps still needed. */
    size_t certain_depth, steps_to_confirm;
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

/* Returns whether a site can be a return address. The kernel and makecontext write return addresses
 * that follow no call, and so does Go for the outermost frame of a goroutine. */
static bool can_be_returned_to(const struct site *site)
{
    const struct cached_rule *rule = site->rule;
    return site->follows_call != TRISTATE_NO ||
           (rule && (rule->is_signal_frame || rule->return_address.how == RULE_UNDEFINED));
}

/* Returns whether the call before a return address can have led to the current frame. */
static bool matches_call(const struct walk *walk, const struct cached_rule *rule,
                         const struct site *caller)
{
    if (rule->source == RULE_GUESSED && caller->calls_cfi &&
        caller->call_target != walk->site->function_start)
        return false;
    return rule->is_signal_frame || can_be_returned_to(caller);
}

/* Notes that the step that is being taken rests on a guess. */
static void await_confirmation(struct walk *walk)
{
    if (walk->steps_to_confirm == 0)
        walk->certain_depth = walk->depth;
    walk->steps_to_confirm = CONFIRMING_STEPS;
}

/* Steps to the caller once state.cfa is set. If it fails, it changes none of the registers. */
static bool step_from_cfa(struct walk *walk, const struct cached_rule *rule, bool checks_call)
{
    struct frame_state *state = &walk->state;
    const struct arch *arch = state->sample->arch;
    /* Two kinds of frame can do without a CFA. A signal frame on an alternate stack has lost the
     * old stack pointer, but still holds the interrupted pc. In longjmp, the CFA is the jump
     * buffer, which may be anywhere, and the stack pointer has a rule of its own. */
    if (!state->cfa.known && !rule->is_signal_frame && !find_register(rule, arch->sp))
        return stop(walk, state->unknown_reason);
    struct word caller = recover_register(walk, rule, &rule->return_address, arch->lr);
    if (!caller.known)
        return stop(walk, state->unknown_reason);
    if (caller.address == NOT_CODE)
        return stop(walk, caller.value == 0 && rule->source == RULE_FROM_TABLE &&
                                  walk->steps_to_confirm == 0
                              ? ENDING_COMPLETE
                              : ENDING_BAD_DATA);
    const struct site *site = rule_cache_site(walk->cache, caller.address, !rule->is_signal_frame);
    if (checks_call && !matches_call(walk, rule, site))
        return stop(walk, ENDING_BAD_DATA);

    struct word restored[RULE_MAX_REGISTERS], sp = state->cfa;
    bool is_plain = walk->is_return && state->cfa.known;
    for (unsigned i = 0; i < rule->register_count; i++) {
        const struct rule_register *saved = &rule->registers[i];
        /* This is a fast path for recover_register's usual case, a register saved on the stack. */
        if (is_plain && saved->value.how == RULE_AT_CFA)
            restored[i] =
                sample_read(state->sample, state->cfa.value + (uint64_t)saved->value.offset);
        else
            restored[i] = recover_register(walk, rule, &saved->value, saved->number);
        if (saved->number == arch->sp)
            sp = restored[i];
    }
    /* The stack pointer must rise with each step, so that a walk cannot loop. It may stay the same
     * only in a frame that has not made a call, and it may go anywhere at a signal frame. */
    if (sp.known && !rule->is_signal_frame &&
        sp.value < state->registers[arch->sp].value + walk->is_return)
        return stop(walk, sp.value < state->sample->sp ? ENDING_OTHER_STACK : ENDING_BAD_DATA);

    state->registers[arch->sp] = sp;
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number < ARCH_REGISTER_COUNT)
            state->registers[rule->registers[i].number] = restored[i];
    state->pc = caller;
    walk->site = site;
    walk->is_return = !rule->is_signal_frame;
    walk->sp_is_guessed = false;
    if (rule->source == RULE_GUESSED)
        await_confirmation(walk);
    else if (walk->steps_to_confirm > 0)
        walk->steps_to_confirm--;
    return true;
}

static bool step_by_rule(struct walk *walk, const struct cached_rule *rule, bool checks_call)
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
    return step_from_cfa(walk, rule, checks_call);
}

/* Steps out of a leaf whose CFI loads the CFA from below the stack pointer, where the copy does not
 * reach. OpenSSL's SHA-2 for AVX2 does that while it moves the stack pointer in a loop. It keeps
 * the same pointer in its frame too, so this looks there for a pointer to a return address. */
static bool step_without_red_zone(struct walk *walk, const struct cached_rule *rule)
{
    struct frame_state *state = &walk->state;
    const struct decoded_sample *sample = state->sample;
    if (walk->depth > 1 || rule->cfa.how != RULE_EXPRESSION || rule->cfa.operation_count != 3)
        return false;
    const struct rule_operation *ops = rule->operations + rule->cfa.first_operation;
    if (ops[0].atom != DW_OP_breg0 + sample->arch->sp || ops[0].operand >= 0 ||
        ops[1].atom != DW_OP_deref || ops[2].atom != DW_OP_plus_uconst)
        return false;
    for (uint64_t at = sample->sp; at - sample->sp < MAX_SEARCH_BYTES; at += sample->word_bytes) {
        struct word word = sample_read(sample, at);
        if (!word.known || word.address != NOT_CODE || word.value - at > MAX_SEARCH_BYTES)
            continue;
        state->cfa = word_plus(word, ops[2].operand);
        if (step_from_cfa(walk, rule, true)) {
            await_confirmation(walk);
            return true;
        }
    }
    return stop(walk, ENDING_OTHER_STACK);
}

/* Returns whether a step failed in the way that a wrong rule would make it fail. */
static bool suggests_wrong_rule(enum stack_ending ending)
{
    return ending == ENDING_SCRUBBED || ending == ENDING_BAD_DATA;
}

/* Steps out of a frame whose CFI has not led to a return address. The CFI of assembly code is
 * written by hand, and may be wrong. */
static bool step_despite_cfi(struct walk *walk)
{
    const struct cached_rule *inferred =
        rule_cache_site_without_cfi(walk->cache, walk->state.pc.address, walk->is_return)->rule;
    if (inferred && inferred->source == RULE_FROM_CODE && step_by_rule(walk, inferred, true))
        return true;
    /* Go's runtime writes some return addresses itself, as on arm64 for a call to sigpanic. */
    const struct cached_rule *rule = walk->site->rule;
    bool is_go = rule->hint.record != FRAME_RECORD_UNKNOWN;
    return step_by_rule(walk, rule, !is_go || walk->steps_to_confirm > 0);
}

static bool step_from_frameless_leaf(struct walk *walk)
{
    struct frame_state *state = &walk->state;
    struct word *sp = &state->registers[state->sample->arch->sp];
    state->pc = sample_read(state->sample, sp->value);
    sp->value += state->sample->word_bytes;
    walk->site = rule_cache_site(walk->cache, state->pc.address, true);
    walk->is_return = walk->is_unverified = true;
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
    enum record_owner owner = can_be_returned_to(site)
                                  ? record_check(walk->cache, state, walk->is_return)
                                  : RECORD_IS_DOUBTFUL;
    if (owner == RECORD_IS_DOUBTFUL)
        return stop(walk, ENDING_NO_UNWIND_INFO);
    if (owner == RECORD_IS_CALLERS)
        return step_from_frameless_leaf(walk);

    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        state->registers[i] = WORD_UNKNOWN;
    state->registers[arch->fp] = sample_read(sample, fp.value);
    state->registers[arch->sp] = WORD_NUMBER(return_slot + arch->word_bytes);
    state->pc = caller;
    walk->site = site;
    walk->is_unverified |= owner != RECORD_IS_OWN;
    walk->sp_is_guessed = arch->lr != ARCH_NO_REGISTER;
    walk->is_return = true;
    return true;
}

static bool step(struct walk *walk)
{
    const struct frame_state *state = &walk->state;
    const struct cached_rule *rule = walk->site->rule;
    if (!state->registers[state->sample->arch->sp].known)
        return stop(walk, ENDING_OTHER_STACK);
    if (rule) {
        if (step_by_rule(walk, rule, true))
            return true;
        if (rule->source == RULE_FROM_TABLE && walk->ending == ENDING_OTHER_STACK)
            return step_without_red_zone(walk, rule);
        if (rule->source == RULE_FROM_TABLE)
            return suggests_wrong_rule(walk->ending) && step_despite_cfi(walk);
        if (rule->source == RULE_FROM_CODE &&
            (walk->ending == ENDING_TRUNCATED || walk->ending == ENDING_COMPLETE))
            return false;
    }
    enum code_kind kind = rule_cache_kind(walk->cache, state->pc.address);
    if (!code_kind_has(kind, CODE_MAY_USE_FRAME_POINTER) ||
        (code_kind_has(kind, CODE_NEEDS_FILE_TO_UNWIND) && !walk->site->has_binary))
        return stop(walk, ENDING_NO_BINARY);
    return step_by_frame_pointer(walk);
}

static void unwind(struct rule_cache *cache, const struct decoded_sample *sample, bool is_return,
                   struct trace *trace)
{
    trace->has_unverified_step = false;
    trace->outermost.cfa = 0;
    if (!sample->arch || !(sample->flags & WIRE_SAMPLE_STACK)) {
        trace_push(trace, sample->user_pc, is_return);
        trace->ending = sample->arch ? ENDING_BAD_DATA : ENDING_NO_UNWIND_INFO;
        return;
    }
    struct walk walk = {.cache = cache, .state.sample = sample, .is_return = is_return};
    struct frame_state *state = &walk.state;
    memcpy(state->registers, sample->registers, sizeof state->registers);
    state->registers[sample->arch->sp] = WORD_NUMBER(sample->sp);
    state->pc = (struct word){cache->addresses[sample->user_pc].offset, sample->user_pc, true};
    walk.site = rule_cache_site(cache, sample->user_pc, is_return);
    size_t first = trace->frames.count;
    do {
        uint64_t sp = state->registers[sample->arch->sp].value;
        ARRAY_PUSH(trace->frames,
                   (struct trace_frame){sp, state->pc.address, walk.is_return, walk.is_unverified});
        walk.ending = ENDING_TRUNCATED;
    } while (++walk.depth < MAX_FRAMES && step(&walk));

    /* A step that fails for want of a return address has still computed the CFA. */
    trace->outermost.sp = trace->frames.items[trace->frames.count - 1].sp;
    if (walk.site->rule && state->cfa.known)
        trace->outermost.cfa = state->cfa.value;
    trace->ending = walk.ending;
    trace->has_unverified_step = walk.is_unverified || walk.steps_to_confirm > 0;
    if (walk.ending == ENDING_COMPLETE && walk.is_unverified)
        trace->ending = ENDING_UNVERIFIED;
    if (walk.steps_to_confirm > 0 &&
        (suggests_wrong_rule(walk.ending) || walk.ending == ENDING_NO_UNWIND_INFO)) {
        trace->frames.count = first + walk.certain_depth;
        trace->ending = ENDING_NO_UNWIND_INFO;
    }
}

void unwinder_run(struct rule_cache *cache, const struct decoded_sample *sample,
                  struct trace *trace)
{
    unwind(cache, sample, false, trace);
}

void unwinder_resume(struct rule_cache *cache, const struct decoded_sample *sample,
                     struct trace *trace)
{
    unwind(cache, sample, true, trace);
}
