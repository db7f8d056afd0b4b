/* How to step from one code address to its caller: a row of CFI, reduced to plain data. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum {
    RULE_MAX_REGISTERS = 33,
    RULE_MAX_OPERATIONS = 96,
};

/* One DWARF operation, with libdw's operands, except that the operand of DW_OP_skip and DW_OP_bra
 * is the index, within the expression, of the operation to go on with. */
struct rule_operation {
    int64_t operand, operand2;
    uint8_t atom;
};

enum rule_how {
    RULE_UNDEFINED,
    RULE_REGISTER,      /* The value of register `base` plus `offset`. */
    RULE_AT_CFA,        /* Saved at CFA + offset. */
    RULE_CFA,           /* The value CFA + offset. */
    RULE_AT_EXPRESSION, /* Saved where the expression points. DW_OP_call_frame_cfa pushes the CFA.
                         */
    RULE_EXPRESSION,    /* The expression's value. */
};

struct rule_value {
    int32_t offset;
    uint8_t how;
    uint8_t base;
    uint8_t first_operation, operation_count;
};

/* Padding and unused entries are zero, so that rules can be hashed whole. */
struct unwind_rule {
    struct rule_value cfa;            /* RULE_UNDEFINED in a function that switches stacks. */
    struct rule_value return_address; /* RULE_UNDEFINED in a stack's outermost frame. */
    bool is_signal_frame;
    uint8_t register_count, operation_count;
    /* Only registers that this frame saved or computes. The caller's sp is the CFA unless listed.
     */
    struct rule_register {
        struct rule_value value;
        uint8_t number;
    } registers[RULE_MAX_REGISTERS];
    struct rule_operation operations[RULE_MAX_OPERATIONS];
};

enum site_answer {
    SITE_UNKNOWN,
    SITE_NO,
    SITE_YES,
};

#define SITE_NO_OFFSET UINT64_MAX

/* What a binary says about one offset. A return address is looked up at offset - 1. */
struct code_site {
    uint64_t offset;
    bool is_return;

    uint8_t follows_call; /* For a return address: an enum site_answer, from the instructions. */
    int32_t rule;         /* An index into the rules that came with it; -1 where there is none. */
    uint64_t function_start; /* By CFI, else by symbol; or SITE_NO_OFFSET. */
    uint64_t call_target;    /* Of the direct call before a return address; or SITE_NO_OFFSET. */
};
