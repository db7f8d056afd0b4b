/* A frame formula says what the registers will hold once the function has returned, in terms of the
 * registers and the stack before one of its instructions. That is what an unwind rule says too.
 *
 * At a return the formula is known. The formula before any other instruction follows from the one
 * after it, by substitution: if the return address is the word at sp after "pop %rbx", then it is
 * the word at sp + 8 before. Two loads are enough for a function that realigns the stack and keeps
 * its old stack pointer in a stack slot. */
#pragma once
#include "collector/inspector/code/effects.h"
#include "collector/model/unwind_rule.h"

enum {
    FORMULA_MAX_LOADS = 2,
    FORMULA_MAX_SAVED = 11,
};

/* The value of `base` plus offsets[0]. Each load then reads the word there, and adds the next
 * offset. Unused offsets are zero. */
struct term {
    int32_t offsets[FORMULA_MAX_LOADS + 1];
    uint16_t base; /* ARCH_NO_REGISTER if the value is unknown. */
    uint16_t loads;
};

struct frame_formula {
    struct term cfa, return_address;
    struct term saved[FORMULA_MAX_SAVED]; /* The registers that a function must preserve. */
};

struct frame_formula frame_formula_at_return(const struct arch *arch);

/* Turns the formula after an instruction into the one before it. Returns whether that differs. */
bool frame_formula_step_back(struct frame_formula *formula, const struct arch *arch,
                             const struct effects *effects);

/* Returns whether the formula still gives the return address, from a place where that can be. */
bool frame_formula_is_usable(const struct frame_formula *formula, const struct arch *arch);
/* Returns whether the stack pointer is where it was when the function was entered. */
bool frame_formula_is_frameless(const struct frame_formula *formula, const struct arch *arch);
/* Returns whether the two put the CFA at different distances from the same register. */
bool frame_formulas_conflict(const struct frame_formula *a, const struct frame_formula *b);

/* Fills in `rule`, which must be zeroed. Returns false if the formula does not give the CFA. */
bool frame_formula_to_rule(const struct frame_formula *formula, const struct arch *arch,
                           struct unwind_rule *rule);
