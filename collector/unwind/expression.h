/* Evaluates the DWARF expressions in CFI (DWARF 5, section 2.5). Some registers and stack words may
 * be unknown, because the agent scrubbed them or did not copy them. */
#pragma once
#include "collector/model/unwind_rule.h"
#include "collector/unwind/decoded_sample.h"

/* The registers of the frame that is being unwound. */
struct frame_state {
    const struct decoded_sample *sample;
    struct word pc, cfa;
    struct word registers[ARCH_REGISTER_COUNT];
    /* Why the latest read of a register or stack word gave an unknown value. If unwinding cannot go
     * on without that value, this is recorded as the reason why the stack ends. */
    enum stack_ending unknown_reason;
};

/* Adding zero returns the word itself, so that a code address stays a code address. */
static inline struct word word_plus(struct word word, int64_t offset)
{
    return offset == 0 || !word.known ? word : WORD_NUMBER(word.value + (uint64_t)offset);
}

static inline struct word frame_state_register(struct frame_state *state, uint64_t number)
{
    if (number == state->sample->arch->pc && number != ARCH_NO_REGISTER)
        return state->pc;
    struct word word = number < ARCH_REGISTER_COUNT ? state->registers[number] : WORD_UNKNOWN;
    if (!word.known)
        state->unknown_reason = state->sample->raw ? ENDING_BAD_DATA : ENDING_SCRUBBED;
    return word;
}

/* Returns the reason why a stack ends, if unwinding needs the unknown word at this address. */
enum stack_ending ending_for_failed_read(const struct decoded_sample *sample,
                                         uint64_t runtime_addr);

static inline struct word frame_state_load(struct frame_state *state, uint64_t runtime_addr)
{
    struct word word = sample_read(state->sample, runtime_addr);
    if (!word.known)
        state->unknown_reason = ending_for_failed_read(state->sample, runtime_addr);
    return word;
}

/* Returns the expression's value. If the value is unknown, state->unknown_reason says why. */
struct word expression_evaluate(struct frame_state *state, const struct rule_operation *operations,
                                size_t count);
