#include "collector/inspector/code/frame_formula.h"

#include <dwarf.h>

#define MAX_OFFSET_BYTES (1 << 28)
#define TERM_UNKNOWN ((struct term){.base = ARCH_NO_REGISTER})

/* Returns the registers that a function must preserve. The list ends in ARCH_NO_REGISTER. */
static const uint8_t *saved_registers(const struct arch *arch)
{
    static const uint8_t x86_64[] = {6, 3, 12, 13, 14, 15, ARCH_NO_REGISTER};
    static const uint8_t x86_32[] = {5, 3, 6, 7, ARCH_NO_REGISTER};
    static const uint8_t arm64[] = {29, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, ARCH_NO_REGISTER};
    if (arch == &arch_arm64)
        return arm64;
    return arch == &arch_i386 ? x86_32 : x86_64;
}

static bool is_known(const struct term *term)
{
    return term->base != ARCH_NO_REGISTER;
}

struct frame_formula frame_formula_at_return(const struct arch *arch)
{
    struct frame_formula formula = {.cfa.base = arch->sp, .return_address.base = arch->lr};
    if (arch->lr == ARCH_NO_REGISTER) {
        formula.cfa.offsets[0] = arch->word_bytes;
        formula.return_address = (struct term){.base = arch->sp, .loads = 1};
    }
    const uint8_t *numbers = saved_registers(arch);
    for (size_t i = 0; numbers[i] != ARCH_NO_REGISTER; i++)
        formula.saved[i].base = numbers[i];
    return formula;
}

/* Returns the value that the term has after the move, in terms of the state before it. */
static struct term before_move(struct term term, const struct move *move)
{
    const int32_t *offsets = term.offsets;
    if (move->kind == MOVE_STORE) {
        if (term.base != move->base || term.loads == 0 || offsets[0] != move->offset)
            return term;
        return move->reg == ARCH_NO_REGISTER
                   ? TERM_UNKNOWN
                   : (struct term){{offsets[1], offsets[2]}, move->reg, term.loads - 1};
    }
    if (term.base != move->reg)
        return term;
    if (llabs((int64_t)offsets[0] + move->offset) > MAX_OFFSET_BYTES)
        return TERM_UNKNOWN;
    if (move->kind == MOVE_ADD)
        return (struct term){
            {offsets[0] + move->offset, offsets[1], offsets[2]}, move->base, term.loads};
    if (term.loads == FORMULA_MAX_LOADS)
        return TERM_UNKNOWN;
    return (struct term){{move->offset, offsets[0], offsets[1]}, move->base, term.loads + 1};
}

static bool is_below_sp(const struct term *term, const struct arch *arch)
{
    return term->base == arch->sp && term->loads > 0 && term->offsets[0] < 0;
}

/* `own` is the register whose value the term gives, or ARCH_NO_REGISTER. Returns whether the term
 * has changed. */
static bool step_term_back(struct term *term, unsigned own, const struct arch *arch,
                           const struct effects *effects)
{
    if (!is_known(term))
        return false;
    struct term before = effects->overwritten >> term->base & 1 ? TERM_UNKNOWN : *term;
    for (size_t i = effects->move_count; i > 0 && is_known(&before); i--) {
        const struct move *move = &effects->moves[i - 1];
        bool copies_sp =
            move->kind == MOVE_ADD && move->reg != arch->sp && before.base == move->reg;
        before = before_move(before, move);
        /* A function may save a register through sp, and restore it through a copy of sp. A slot
         * that is below sp when the copy is made has yet to be filled from the register. */
        if (copies_sp && is_below_sp(&before, arch))
            before = (struct term){.base = (uint16_t)own};
    }
    bool changed = memcmp(term, &before, sizeof before) != 0;
    *term = before;
    return changed;
}

bool frame_formula_step_back(struct frame_formula *formula, const struct arch *arch,
                             const struct effects *effects)
{
    if (effects->move_count == 0 && effects->overwritten == 0)
        return false;
    bool changed = step_term_back(&formula->cfa, ARCH_NO_REGISTER, arch, effects);
    changed |= step_term_back(&formula->return_address, arch->lr, arch, effects);
    const uint8_t *numbers = saved_registers(arch);
    for (size_t i = 0; numbers[i] != ARCH_NO_REGISTER; i++)
        changed |= step_term_back(&formula->saved[i], numbers[i], arch, effects);
    return changed;
}

bool frame_formula_is_frameless(const struct frame_formula *formula, const struct arch *arch)
{
    int pushed_bytes = arch->lr == ARCH_NO_REGISTER ? arch->word_bytes : 0;
    return formula->cfa.base == arch->sp && formula->cfa.loads == 0 &&
           formula->cfa.offsets[0] <= pushed_bytes;
}

/* Returns whether two terms differ at most in the offset that is added last. */
static bool have_same_origin(const struct term *a, const struct term *b)
{
    return is_known(a) && a->base == b->base && a->loads == b->loads &&
           memcmp(a->offsets, b->offsets, a->loads * sizeof *a->offsets) == 0;
}

bool frame_formulas_conflict(const struct frame_formula *a, const struct frame_formula *b)
{
    return have_same_origin(&a->cfa, &b->cfa) &&
           a->cfa.offsets[a->cfa.loads] != b->cfa.offsets[b->cfa.loads];
}

/* Returns the address from which a term's value is loaded unchanged, if there is one. */
static struct term slot_of(struct term term)
{
    if (term.loads == 0 || term.offsets[term.loads] != 0)
        return TERM_UNKNOWN;
    term.loads--;
    return term;
}

bool frame_formula_is_usable(const struct frame_formula *formula, const struct arch *arch)
{
    const struct term *return_address = &formula->return_address;
    /* Code that loads both from a saved context, as swapcontext does, is not going to its caller.
     */
    bool switches_stacks = formula->cfa.loads > 0 && formula->cfa.loads == return_address->loads;
    return is_known(return_address) && !is_below_sp(return_address, arch) && !switches_stacks;
}

static void add_operation(struct unwind_rule *rule, unsigned atom, int64_t operand)
{
    struct rule_operation *operation = &rule->operations[rule->operation_count++];
    operation->atom = (uint8_t)atom;
    operation->operand = operand;
}

static struct rule_value to_value(const struct term *term, const struct term *cfa,
                                  const struct arch *arch, struct unwind_rule *rule)
{
    /* The stack copy does not include the red zone. */
    if (!is_known(term) || is_below_sp(term, arch))
        return (struct rule_value){.how = RULE_UNDEFINED};
    if (term->loads == 0)
        return (struct rule_value){term->offsets[0], RULE_REGISTER, (uint8_t)term->base};
    struct term slot = slot_of(*term);
    if (have_same_origin(&slot, cfa))
        return (struct rule_value){slot.offsets[slot.loads] - cfa->offsets[cfa->loads],
                                   RULE_AT_CFA};
    struct rule_value value = {.how = RULE_EXPRESSION, .first_operation = rule->operation_count};
    add_operation(rule, DW_OP_breg0 + term->base, term->offsets[0]);
    for (size_t i = 1; i <= term->loads; i++) {
        add_operation(rule, DW_OP_deref, 0);
        add_operation(rule, DW_OP_plus_uconst, term->offsets[i]);
    }
    value.operation_count = rule->operation_count - value.first_operation;
    return value;
}

bool frame_formula_to_rule(const struct frame_formula *formula, const struct arch *arch,
                           struct unwind_rule *rule)
{
    /* The return address marks the CFA even if the function goes on to pop its arguments. */
    struct term cfa = slot_of(formula->return_address);
    if (is_known(&cfa) && arch->lr == ARCH_NO_REGISTER)
        cfa.offsets[cfa.loads] += arch->word_bytes;
    else
        cfa = formula->cfa;
    rule->cfa = to_value(&cfa, &TERM_UNKNOWN, arch, rule);
    rule->return_address = to_value(&formula->return_address, &cfa, arch, rule);
    const uint8_t *numbers = saved_registers(arch);
    for (size_t i = 0; numbers[i] != ARCH_NO_REGISTER; i++) {
        const struct term *term = &formula->saved[i];
        if (term->base == numbers[i] && term->loads == 0 && term->offsets[0] == 0)
            continue;
        rule->registers[rule->register_count].number = numbers[i];
        rule->registers[rule->register_count++].value = to_value(term, &cfa, arch, rule);
    }
    return rule->cfa.how != RULE_UNDEFINED && rule->return_address.how != RULE_UNDEFINED;
}
