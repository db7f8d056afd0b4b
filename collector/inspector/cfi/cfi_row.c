#include "collector/inspector/cfi/cfi_row.h"

#include <dwarf.h>

enum {
    BRANCH_BYTES = 3 /* DW_OP_skip and DW_OP_bra, whose distance counts from their end. */
};

enum register_state {
    REGISTER_UNDEFINED,
    REGISTER_UNCHANGED,
    REGISTER_DESCRIBED,
    REGISTER_UNREADABLE,
};

static bool set_simple(struct rule_value *value, enum rule_how how, uint64_t base, uint64_t offset)
{
    if (base >= ARCH_REGISTER_COUNT || (int64_t)offset != (int32_t)offset)
        return false;
    *value = (struct rule_value){.how = how, .base = (uint8_t)base, .offset = (int32_t)offset};
    return true;
}

/* The index of the operation that a branch goes to; count for the end; -1 if there is none. */
static int64_t branch_target(const Dwarf_Op *ops, size_t count, const Dwarf_Op *branch)
{
    int64_t target = (int64_t)branch->offset + BRANCH_BYTES + (int16_t)branch->number;
    for (size_t i = 0; i < count; i++)
        if ((int64_t)ops[i].offset == target)
            return (int64_t)i;
    return target > (int64_t)ops[count - 1].offset ? (int64_t)count : -1;
}

static bool set_expression(struct unwind_rule *rule, struct rule_value *value, enum rule_how how,
                           const Dwarf_Op *ops, size_t count)
{
    if (count == 0 || count > (size_t)RULE_MAX_OPERATIONS - rule->operation_count)
        return false;
    *value = (struct rule_value){
        .how = how, .first_operation = rule->operation_count, .operation_count = (uint8_t)count};
    for (size_t i = 0; i < count; i++) {
        struct rule_operation *operation = &rule->operations[rule->operation_count++];
        operation->atom = ops[i].atom;
        operation->operand = (int64_t)ops[i].number;
        operation->operand2 = (int64_t)ops[i].number2;
        if (ops[i].atom == DW_OP_skip || ops[i].atom == DW_OP_bra) {
            operation->operand = branch_target(ops, count, &ops[i]);
            if (operation->operand < 0)
                return false;
        }
    }
    return true;
}

static bool reduce_cfa(Dwarf_Frame *row, struct unwind_rule *rule)
{
    Dwarf_Op *ops;
    size_t count;
    if (dwarf_frame_cfa(row, &ops, &count) != 0)
        return false;
    if (count == 1 && ops[0].atom == DW_OP_bregx)
        return set_simple(&rule->cfa, RULE_REGISTER, ops[0].number, ops[0].number2);
    return set_expression(rule, &rule->cfa, RULE_EXPRESSION, ops, count);
}

/* libdw spells every register rule as a location expression, which ends in DW_OP_stack_value if it
 * gives the value instead of where that is saved. */
static bool reduce_location(struct unwind_rule *rule, struct rule_value *value, const Dwarf_Op *ops,
                            size_t count)
{
    if (count == 1 && ops[0].atom == DW_OP_regx)
        return set_simple(value, RULE_REGISTER, ops[0].number, 0);
    bool is_value = ops[count - 1].atom == DW_OP_stack_value;
    count -= is_value;
    if (ops[0].atom == DW_OP_call_frame_cfa &&
        (count == 1 || (count == 2 && ops[1].atom == DW_OP_plus_uconst)))
        return set_simple(value, is_value ? RULE_CFA : RULE_AT_CFA, 0,
                          count == 2 ? ops[1].number : 0);
    return set_expression(rule, value, is_value ? RULE_EXPRESSION : RULE_AT_EXPRESSION, ops, count);
}

static enum register_state reduce_register(Dwarf_Frame *row, int number, struct unwind_rule *rule,
                                           struct rule_value *value)
{
    Dwarf_Op storage[3], *ops;
    size_t count;
    if (dwarf_frame_register(row, number, storage, &ops, &count) != 0)
        return REGISTER_UNREADABLE;
    if (count == 0)
        return ops ? REGISTER_UNDEFINED : REGISTER_UNCHANGED;
    return reduce_location(rule, value, ops, count) ? REGISTER_DESCRIBED : REGISTER_UNREADABLE;
}

static bool reduce_return_address(Dwarf_Frame *row, const struct arch *arch,
                                  struct unwind_rule *rule)
{
    int column = dwarf_frame_info(row, NULL, NULL, &rule->is_signal_frame);
    if (column < 0)
        return false;
    enum register_state state = reduce_register(row, column, rule, &rule->return_address);
    /* Assembly may name a scratch register as the return column, and those start as undefined. */
    if (state == REGISTER_UNDEFINED && column != arch->pc && column != arch->lr)
        state = REGISTER_UNCHANGED;
    if (state == REGISTER_UNCHANGED)
        return column != arch->pc &&
               set_simple(&rule->return_address, RULE_REGISTER, (uint64_t)column, 0);
    return state != REGISTER_UNREADABLE;
}

bool cfi_row_reduce(Dwarf_Frame *row, const struct arch *arch, struct unwind_rule *rule)
{
    if (!reduce_cfa(row, rule) || !reduce_return_address(row, arch, rule))
        return false;
    /* Where the program counter has a number, it follows the general registers. */
    int general_count = arch->pc == ARCH_NO_REGISTER ? ARCH_REGISTER_COUNT : arch->pc;
    for (int number = 0; number < general_count; number++) {
        struct rule_value value = {0};
        enum register_state state = reduce_register(row, number, rule, &value);
        /* "Undefined" cannot be believed: libdw's defaults say it of rbx, which callees keep. */
        if (state == REGISTER_UNDEFINED || state == REGISTER_UNCHANGED)
            continue;
        if (state == REGISTER_UNREADABLE)
            value = (struct rule_value){.how = RULE_UNDEFINED};
        if (number == arch->sp && value.how == RULE_CFA && value.offset == 0)
            continue;
        struct rule_register *saved = &rule->registers[rule->register_count++];
        saved->number = (uint8_t)number;
        saved->value = value;
    }
    return true;
}
