/* Unwind rules, which say how to get from one code address to its caller. A rule is one row of call
 * frame information (CFI), reduced to plain data so that it can cross from the inspector's child
 * process to the unwinder. The CFA is the stack pointer's value before the call. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "shared/base/cursor.h"

enum {
    RULE_MAX_REGISTERS = 33,
    RULE_MAX_OPERATIONS = 96,
    FUNCTION_MAX_PARTS = 8,
};

/* One operation of a DWARF expression, with its operands as libdw gives them. The exception is
 * DW_OP_skip and DW_OP_bra, whose operand here is the index of the operation to jump to. */
struct rule_operation {
    int64_t operand, operand2;
    uint8_t atom;
};

enum rule_how {
    RULE_UNDEFINED,
    RULE_REGISTER, /* The value of register `base` plus `offset`. */
    RULE_AT_CFA,   /* Saved at CFA + offset. */
    RULE_CFA,      /* The value CFA + offset. */
    /* Saved at the address that the expression computes. DW_OP_call_frame_cfa pushes the CFA. */
    RULE_AT_EXPRESSION,
    RULE_EXPRESSION, /* The expression's value. */
};

struct rule_value {
    int32_t offset;
    uint8_t how;
    uint8_t base;
    uint8_t first_operation, operation_count;
};

/* What the frame pointer points to at an address. CFI does not say, but Go's table does. A frame
 * record is a saved frame pointer, followed by a return address. */
enum frame_record {
    FRAME_RECORD_UNKNOWN,
    FRAME_RECORD_OWN,       /* The function's own record, once its prologue has run. */
    FRAME_RECORD_OF_CALLER, /* The function has no record, and leaves the frame pointer alone. */
    FRAME_RECORD_STALE,     /* The function has left its caller's stack, and never returns to it. */
};

struct record_hint {
    /* If only one place calls this function from another stack, these are the start of the calling
     * function and the call's return address, both counted from this function's start. Else 0. */
    int32_t caller_start, caller_return;
    uint32_t record; /* An enum frame_record. */
};

/* Where a rule comes from, which decides how the unwinder checks the step that it gives. */
enum rule_source {
    RULE_FROM_TABLE, /* From CFI, Go's table or a known trampoline. */
    RULE_FROM_CODE,  /* It follows from the instructions. */
    RULE_GUESSED,    /* It follows from the instructions, if a guess about a jump or call holds. */
};

/* Padding and unused entries must be zero, because rules are hashed as raw bytes. */
struct unwind_rule {
    struct rule_value cfa;            /* RULE_UNDEFINED in a function that switches stacks. */
    struct rule_value return_address; /* RULE_UNDEFINED in a stack's outermost frame. */
    struct record_hint hint;
    bool is_signal_frame;
    uint8_t register_count, operation_count;
    uint8_t source; /* An enum rule_source. */
    /* This lists only the registers that the frame saved or computes. The caller's sp is the CFA
     * unless it is listed here. */
    struct rule_register {
        struct rule_value value;
        uint8_t number;
    } registers[RULE_MAX_REGISTERS];
    struct rule_operation operations[RULE_MAX_OPERATIONS];
};

/* The unwind table of one JIT function, from a jitdump. It is untrusted, and may be empty. */
struct jit_unwind_table {
    struct cursor eh_frame;
    uint16_t elf_machine;
};

enum tristate {
    TRISTATE_UNKNOWN,
    TRISTATE_NO,
    TRISTATE_YES,
};

#define SITE_NO_OFFSET UINT64_MAX
/* This bit in a site's offset asks for the rule that the instructions give, whatever the CFI says.
 */
#define SITE_WITHOUT_CFI (UINT64_C(1) << 63)

/* A site is what a binary says about one of its code addresses: how to unwind from there, and which
 * function holds it. A return address is looked up at offset - 1, inside the call. */
struct code_site {
    uint64_t offset;
    bool is_return;

    /* An enum tristate: whether the instruction before a return address is a call. */
    uint8_t follows_call;
    uint8_t
        calls_cfi; /* Whether that call goes straight to a function with CFI, and not to a PLT. */
    int32_t rule;  /* An index into the rules of the same response, or -1 if there is no rule. */
    /* The offset of the enclosing function, from CFI or symbols. SITE_NO_OFFSET if unknown. */
    uint64_t function_start;
    /* The target of the direct call before a return address, or SITE_NO_OFFSET. */
    uint64_t call_target;
};

/* Where the code of one function lies in its file. The first part is the one that was asked for,
 * and the others are those that the compiler has moved away from it, such as its .cold part. */
struct function_code {
    struct code_part {
        uint64_t offset, bytes;
    } parts[FUNCTION_MAX_PARTS];
    uint64_t part_count;
};

static inline bool function_code_holds(const struct function_code *code, uint64_t file_offset)
{
    for (size_t i = 0; i < code->part_count; i++)
        if (file_offset - code->parts[i].offset < code->parts[i].bytes)
            return true;
    return false;
}
