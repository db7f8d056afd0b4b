/* Each step applies the cached CFI rule for the frame's address. Without one it follows the frame
 * pointer, but only to a word that can be a return address: a short stack beats a guessed one. */
#include "collector/unwind/unwinder.h"

#include "collector/unwind/expression.h"

enum {
    MAX_FRAMES = SAMPLE_MAX_SLOTS,
    /* How far into a function without CFI or a symbol the leaf may lie from a call's target. */
    LEAF_REACH_BYTES = 4096,
};

struct walk {
    struct rule_cache *cache;
    struct frame_state state;
    bool is_return;     /* Whether state.pc is a return address. */
    bool sp_is_guessed; /* After a frame record on arm64, which need not top its frame. */
    enum stack_ending ending;
};

static bool stop(struct walk *walk, enum stack_ending ending)
{
    walk->ending = ending;
    return false;
}

/* For the two AT kinds this is the slot's address. */
static inline struct word locate(struct frame_state *state, const struct cached_rule *rule,
                                 const struct rule_value *value)
{
    struct word base;
    switch (value->how) {
    case RULE_AT_CFA:
    case RULE_CFA:
        base = state->cfa;
        break;
    case RULE_REGISTER:
        base = frame_state_register(state, value->base);
        break;
    case RULE_AT_EXPRESSION:
    case RULE_EXPRESSION:
        return expression_evaluate(state, rule->operations + value->first_operation,
                                   value->operation_count);
    default:
        return WORD_UNKNOWN;
    }
    return base.known && value->offset ? WORD_NUMBER(base.value + (uint64_t)value->offset) : base;
}

static inline struct word recover(struct walk *walk, const struct cached_rule *rule,
                                  const struct rule_value *value, unsigned number)
{
    struct frame_state *state = &walk->state;
    struct word word = locate(state, rule, value);
    if (!word.known || (value->how != RULE_AT_CFA && value->how != RULE_AT_EXPRESSION))
        return word;
    /* In an epilogue the CFI still names slots that were popped: the register is restored. */
    if (!walk->is_return && number < ARCH_REGISTER_COUNT &&
        word.value < state->registers[state->sample->arch->sp].value &&
        !sample_copy_holds(state->sample, word.value))
        return state->registers[number];
    return frame_state_load(state, word.value);
}

/* On arm64 a frame record may lie anywhere in its frame, so following one leaves sp unknown. A
 * caller whose CFI says where it saved its own record gives the position back. */
static struct word cfa_from_frame_record(struct frame_state *state, const struct cached_rule *rule)
{
    unsigned fp = state->sample->arch->fp;
    state->why_unknown = ENDING_NO_UNWIND_INFO;
    for (unsigned i = 0; i < rule->register_count; i++) {
        const struct rule_register *saved = &rule->registers[i];
        if (saved->number == fp && saved->value.how == RULE_AT_CFA && state->registers[fp].known)
            return WORD_NUMBER(state->registers[fp].value - (uint64_t)saved->value.offset);
    }
    return WORD_UNKNOWN;
}

static bool restores(const struct cached_rule *rule, unsigned number)
{
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number == number)
            return true;
    return false;
}

static bool step_by_rule(struct walk *walk, const struct cached_rule *rule)
{
    struct frame_state *state = &walk->state;
    const struct arch *arch = state->sample->arch;
    if (rule->return_address.how == RULE_UNDEFINED)
        return stop(walk, ENDING_COMPLETE);
    if (rule->cfa.how == RULE_UNDEFINED)
        return stop(walk, ENDING_OTHER_STACK);

    state->cfa = WORD_UNKNOWN;
    state->cfa = walk->sp_is_guessed && rule->cfa.base == arch->sp
                     ? cfa_from_frame_record(state, rule)
                     : locate(state, rule, &rule->cfa);
    /* A handler on an alternate stack has lost the old sp, but still knows the interrupted pc. And
     * the CFA of longjmp is its buffer, which may be anywhere. */
    if (!state->cfa.known && !rule->is_signal_frame && !restores(rule, arch->sp))
        return stop(walk, state->why_unknown);
    struct word caller = recover(walk, rule, &rule->return_address, arch->lr);
    if (!caller.known)
        return stop(walk, state->why_unknown);
    if (caller.address == NOT_CODE)
        return stop(walk, caller.value == 0 ? ENDING_COMPLETE : ENDING_BAD_DATA);

    struct word restored[RULE_MAX_REGISTERS];
    bool is_plain = walk->is_return && state->cfa.known;
    for (unsigned i = 0; i < rule->register_count; i++) {
        const struct rule_register *saved = &rule->registers[i];
        restored[i] =
            is_plain && saved->value.how == RULE_AT_CFA /* As nearly always. */
                ? sample_read(state->sample, state->cfa.value + (uint64_t)saved->value.offset)
                : recover(walk, rule, &saved->value, saved->number);
    }
    uint64_t old_sp = state->registers[arch->sp].value;
    state->registers[arch->sp] = state->cfa;
    for (unsigned i = 0; i < rule->register_count; i++)
        if (rule->registers[i].number < ARCH_REGISTER_COUNT)
            state->registers[rule->registers[i].number] = restored[i];

    /* Only a frame that has not called anything yet can be empty, so every walk ends. */
    struct word sp = state->registers[arch->sp];
    if (sp.known && !rule->is_signal_frame && sp.value < old_sp + walk->is_return)
        return stop(walk, sp.value < state->sample->sp ? ENDING_OTHER_STACK : ENDING_BAD_DATA);
    state->pc = caller;
    walk->is_return = !rule->is_signal_frame;
    walk->sp_is_guessed = false;
    return true;
}

/* Whether word is the return address of a direct call to the function that the leaf is in. */
static bool calls_leaf(struct walk *walk, const struct site *leaf_site, struct word word)
{
    if (word.address == NOT_CODE)
        return false;
    const struct location *leaf = rule_cache_address(walk->cache, walk->state.pc.address);
    uint64_t target = rule_cache_site(walk->cache, word.address, true)->call_target;
    if (target == SITE_NO_OFFSET ||
        rule_cache_address(walk->cache, word.address)->binary != leaf->binary)
        return false;
    return leaf_site->function_start == SITE_NO_OFFSET ? leaf->offset - target < LEAF_REACH_BYTES
                                                       : leaf_site->function_start == target;
}

/* A leaf without CFI may have no frame either, and the frame pointer would skip its caller. */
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
    if (fp.known &&
        sample_read(state->sample, fp.value + arch->word_bytes).address == caller.address)
        return false;
    if (uses_link)
        walk->sp_is_guessed = true;
    else
        sp->value += arch->word_bytes;
    state->pc = caller;
    return walk->is_return = true;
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
    if (!caller.known && frame_state_explain_miss(sample, return_slot) == ENDING_TRUNCATED)
        return stop(walk, ENDING_TRUNCATED);
    if (caller.address == NOT_CODE)
        return stop(walk, ENDING_NO_UNWIND_INFO);
    const struct site *site = rule_cache_site(walk->cache, caller.address, true);
    if (site->follows_call == SITE_NO && !(site->rule && site->rule->is_signal_frame))
        return stop(walk, ENDING_NO_UNWIND_INFO);

    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        state->registers[i] = WORD_UNKNOWN;
    state->registers[arch->fp] = sample_read(sample, fp.value);
    state->registers[arch->sp] = WORD_NUMBER(return_slot + arch->word_bytes);
    state->pc = caller;
    walk->sp_is_guessed = arch->lr != ARCH_NO_REGISTER;
    return walk->is_return = true;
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
    state->pc =
        (struct word){rule_cache_address(cache, sample->user_pc)->offset, sample->user_pc, true};
    size_t limit = trace->frames.count + MAX_FRAMES;
    do {
        ARRAY_PUSH(trace->frames, (struct trace_frame){state->registers[sample->arch->sp].value,
                                                       state->pc.address, walk.is_return});
    } while (trace->frames.count < limit && step(&walk));
    trace->ending = walk.ending;
}
