#include "collector/unwind/expression.h"

#include <dwarf.h>

#define MAX_DEPTH 32
#define MAX_STEPS 1000
/* An address further above sp than Linux's default stack limit is taken to be on another stack. */
#define MAX_STACK_BYTES (8 * MIB)

/* DWARF's stack machine. An operation on an unknown word gives an unknown word. */
struct machine {
    struct frame_state *state;
    struct word stack[MAX_DEPTH];
    size_t depth;
    bool invalid; /* The expression is malformed, divides by zero or runs for too long. */
};

enum stack_ending ending_for_failed_read(const struct decoded_sample *sample, uint64_t runtime_addr)
{
    if (sample_copy_holds(sample, runtime_addr))
        return ENDING_SCRUBBED;
    return runtime_addr - sample->sp <= MAX_STACK_BYTES ? ENDING_TRUNCATED : ENDING_OTHER_STACK;
}

static void push(struct machine *m, struct word word)
{
    if (m->state->sample->word_bytes == 4 && word.address == NOT_CODE)
        word.value &= UINT32_MAX;
    if (m->depth == MAX_DEPTH)
        m->invalid = true;
    else
        m->stack[m->depth++] = word;
}

static struct word peek(struct machine *m, uint64_t below_top)
{
    m->invalid |= below_top >= m->depth;
    return m->invalid ? WORD_UNKNOWN : m->stack[m->depth - 1 - below_top];
}

static struct word pop(struct machine *m)
{
    struct word top = peek(m, 0);
    m->depth -= !m->invalid;
    return top;
}

static int64_t as_signed(const struct machine *m, uint64_t value)
{
    return m->state->sample->word_bytes == 4 ? (int32_t)value : (int64_t)value;
}

static uint64_t binary_operation(struct machine *m, uint8_t atom, uint64_t a, uint64_t b)
{
    int64_t left = as_signed(m, a), right = as_signed(m, b);
    switch (atom) {
    case DW_OP_and:
        return a & b;
    case DW_OP_or:
        return a | b;
    case DW_OP_xor:
        return a ^ b;
    case DW_OP_plus:
        return a + b;
    case DW_OP_minus:
        return a - b;
    case DW_OP_mul:
        return a * b;
    case DW_OP_div:
        m->invalid |= b == 0;
        return b == 0 || right == -1 ? 0 - a : (uint64_t)(left / right);
    case DW_OP_mod:
        m->invalid |= b == 0;
        return b == 0 ? 0 : a % b;
    case DW_OP_shl:
        return b < 64 ? a << b : 0;
    case DW_OP_shr:
        return b < 64 ? a >> b : 0;
    case DW_OP_shra:
        return (uint64_t)(left >> MIN(b, 63));
    case DW_OP_eq:
        return left == right;
    case DW_OP_ne:
        return left != right;
    case DW_OP_lt:
        return left < right;
    case DW_OP_le:
        return left <= right;
    case DW_OP_gt:
        return left > right;
    case DW_OP_ge:
        return left >= right;
    default:
        m->invalid = true;
        return 0;
    }
}

/* Moves the top entry of the stack below the next count - 1 entries. */
static void rotate(struct machine *m, size_t count)
{
    struct word top = peek(m, 0);
    peek(m, count - 1);
    if (m->invalid)
        return;
    struct word *bottom = &m->stack[m->depth - count];
    memmove(bottom + 1, bottom, (count - 1) * sizeof *bottom);
    *bottom = top;
}

static struct word unary_operation(struct machine *m, const struct rule_operation *op,
                                   struct word word)
{
    if (!word.known)
        return word;
    switch (op->atom) {
    case DW_OP_abs:
        return WORD_NUMBER(as_signed(m, word.value) < 0 ? 0 - word.value : word.value);
    case DW_OP_neg:
        return WORD_NUMBER(0 - word.value);
    case DW_OP_not:
        return WORD_NUMBER(~word.value);
    case DW_OP_plus_uconst:
        return word_plus(word, op->operand);
    default:
        word = frame_state_load(m->state, word.value);
        if (op->atom == DW_OP_deref_size && word.known &&
            (uint64_t)op->operand < m->state->sample->word_bytes)
            return WORD_NUMBER(word.value & ((UINT64_C(1) << (8 * op->operand)) - 1));
        return word;
    }
}

/* Pops an operation's arguments, and returns the word that the operation pushes. */
static struct word compute(struct machine *m, const struct rule_operation *op)
{
    switch (op->atom) {
    case DW_OP_lit0 ... DW_OP_lit31:
        return WORD_NUMBER(op->atom - DW_OP_lit0);
    case DW_OP_const1u ... DW_OP_consts:
        return WORD_NUMBER((uint64_t)op->operand);
    case DW_OP_reg0 ... DW_OP_reg31:
        return frame_state_register(m->state, op->atom - DW_OP_reg0);
    case DW_OP_regx:
        return frame_state_register(m->state, (uint64_t)op->operand);
    case DW_OP_breg0 ... DW_OP_breg31:
        return word_plus(frame_state_register(m->state, op->atom - DW_OP_breg0), op->operand);
    case DW_OP_bregx:
        return word_plus(frame_state_register(m->state, (uint64_t)op->operand), op->operand2);
    case DW_OP_call_frame_cfa:
        return m->state->cfa;
    case DW_OP_dup:
    case DW_OP_over:
        return peek(m, op->atom == DW_OP_over);
    case DW_OP_pick:
        return peek(m, (uint64_t)op->operand);
    case DW_OP_abs:
    case DW_OP_neg:
    case DW_OP_not:
    case DW_OP_plus_uconst:
    case DW_OP_deref:
    case DW_OP_deref_size:
        return unary_operation(m, op, pop(m));
    default:
        break;
    }
    struct word b = pop(m), a = pop(m);
    if (!a.known || !b.known)
        return WORD_UNKNOWN;
    return WORD_NUMBER(binary_operation(m, op->atom, a.value, b.value));
}

struct word expression_evaluate(struct frame_state *state, const struct rule_operation *operations,
                                size_t count)
{
    struct machine m = {.state = state};
    size_t next = 0;
    for (unsigned steps = 0; next < count && !m.invalid; steps++) {
        const struct rule_operation *op = &operations[next++];
        m.invalid = steps == MAX_STEPS;
        if (op->atom == DW_OP_skip || op->atom == DW_OP_bra) {
            struct word condition = op->atom == DW_OP_bra ? pop(&m) : WORD_NUMBER(1);
            if (!condition.known && !m.invalid)
                return condition;
            if (condition.value)
                next = (size_t)op->operand;
        } else if (op->atom == DW_OP_swap || op->atom == DW_OP_rot) {
            rotate(&m, op->atom == DW_OP_swap ? 2 : 3);
        } else if (op->atom == DW_OP_drop) {
            pop(&m);
        } else if (op->atom != DW_OP_nop && op->atom != DW_OP_stack_value) {
            push(&m, compute(&m, op));
        }
    }
    struct word result = pop(&m);
    if (m.invalid)
        state->unknown_reason = ENDING_BAD_DATA;
    return result;
}
