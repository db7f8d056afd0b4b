/* Evaluates the DWARF expressions of CFI (DWARF 5, section 2.5) over a partly known stack. */
#pragma once
#include "collector/model/sample.h"
#include "collector/model/unwind_rule.h"
#include "collector/unwind/decoded_sample.h"

/* One frame's view of a sample. */
struct frame_state {
    const struct decoded_sample *sample;
    struct word pc, cfa;
    struct word registers[ARCH_REGISTER_COUNT];
    enum stack_ending why_unknown; /* What the latest failed read ran into. */
};

static inline struct word frame_state_register(struct frame_state *state, uint64_t number)
{
    if (number == state->sample->arch->pc && number != ARCH_NO_REGISTER)
        return state->pc;
    struct word word = number < ARCH_REGISTER_COUNT ? state->registers[number] : WORD_UNKNOWN;
    if (!word.known)
        state->why_unknown = state->sample->raw ? ENDING_BAD_DATA : ENDING_SCRUBBED;
    return word;
}

enum stack_ending frame_state_explain_miss(const struct decoded_sample *sample,
                                           uint64_t runtime_addr);

static inline struct word frame_state_load(struct frame_state *state, uint64_t runtime_addr)
{
    struct word word = sample_read(state->sample, runtime_addr);
    if (!word.known)
        state->why_unknown = frame_state_explain_miss(state->sample, runtime_addr);
    return word;
}

/* An unknown result leaves its reason in state->why_unknown. */
struct word expression_evaluate(struct frame_state *state, const struct rule_operation *operations,
                                size_t count);
