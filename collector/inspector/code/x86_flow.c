/* This is a data-flow analysis over the instructions of one function. For each instruction it
 * tracks how far rsp and rbp are below the CFA, and where the caller's value of each callee-saved
 * register is. Where two paths meet with different values, that value becomes UNKNOWN and the
 * following instructions are visited again. A value can change only once, so the analysis ends. */
#include "collector/inspector/code/x86_flow.h"

#include "collector/inspector/code/effects.h"
#include "collector/inspector/code/instructions.h"

enum {
    MAX_FUNCTION_BYTES = 64 << 10,
    MAX_SWEEP_BYTES = 4 << 20, /* Searching this much of a file for functions takes about 0.1 s. */
    MAX_FRAME_BYTES = 1 << 28,
    FUNCTION_ALIGNMENT = 16,
    WORD_BYTES = 8,
    UNKNOWN = -1,
};

static const struct {
    ZydisRegister name;
    uint8_t number;
} callee_saved[] = {{ZYDIS_REGISTER_RBP, 6},  {ZYDIS_REGISTER_RBX, 3},  {ZYDIS_REGISTER_R12, 12},
                    {ZYDIS_REGISTER_R13, 13}, {ZYDIS_REGISTER_R14, 14}, {ZYDIS_REGISTER_R15, 15}};

/* The state of the frame before one instruction. */
struct frame_state {
    uint64_t elf_addr;
    int32_t sp, fp; /* These and saved_at are distances in bytes below the CFA, or UNKNOWN. */
    /* Where the caller's value of each register is saved, or 0 if it is still in the register. */
    int32_t saved_at[COUNT_OF(callee_saved)];
};

void x86_flow_deinit(struct x86_flow *flow)
{
    ranges_deinit(&flow->swept);
    ARRAY_FREE(flow->entries);
    ARRAY_FREE(flow->states);
    map_deinit(&flow->state_numbers);
}

size_t x86_flow_bytes(const struct x86_flow *flow)
{
    return flow->entries.capacity * sizeof(uint64_t) + map_bytes(&flow->state_numbers) +
           flow->states.capacity * sizeof(struct frame_state);
}

static bool ends_path(const ZydisDecodedInstruction *head)
{
    return head->mnemonic == ZYDIS_MNEMONIC_RET || head->mnemonic == ZYDIS_MNEMONIC_JMP ||
           head->mnemonic == ZYDIS_MNEMONIC_HLT || head->mnemonic == ZYDIS_MNEMONIC_UD2 ||
           head->mnemonic == ZYDIS_MNEMONIC_INT3;
}

/* Returns the address that an instruction calls directly or loads as a pointer, or 0. */
static uint64_t referenced_addr(const struct x86_flow *flow, const ZydisDecodedInstruction *head,
                                uint64_t next_addr)
{
    if (head->mnemonic == ZYDIS_MNEMONIC_CALL && head->raw.imm[0].is_relative)
        return next_addr + (uint64_t)head->raw.imm[0].value.s;
    if (head->mnemonic == ZYDIS_MNEMONIC_LEA && (head->attributes & ZYDIS_ATTRIB_IS_RELATIVE))
        return next_addr + (uint64_t)head->raw.disp.value;
    if (head->mnemonic == ZYDIS_MNEMONIC_MOV && flow->file->header.e_type == ET_EXEC)
        return head->raw.imm[0].value.u;
    return 0;
}

/* Finds the functions in a range of stripped code, in one pass. An address starts a function if the
 * code calls it or loads it as a pointer, and if it follows padding, a call, a jump or a return. */
static void find_entries(struct x86_flow *flow, const struct range *code)
{
    ZydisDecoder decoder;
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    SCOPED(map) referenced = {0};
    AUTO_FREE ARRAY(uint64_t) candidates = {0};
    ARRAY_PUSH(candidates, code->start);
    struct cursor in = elf_file_read(flow->file, code->start);
    for (uint64_t at = code->start; at < code->end && in.left > 0;) {
        ZydisDecodedInstruction head;
        if (!ZYAN_SUCCESS(ZydisDecoderDecodeInstruction(&decoder, NULL, in.at, in.left, &head)))
            head = (ZydisDecodedInstruction){.length = 1};
        cursor_take(&in, head.length);
        at += head.length;
        map_put(&referenced, MAP_KEY(referenced_addr(flow, &head, at), 0), true);
        if (ends_path(&head) || head.mnemonic == ZYDIS_MNEMONIC_NOP ||
            head.mnemonic == ZYDIS_MNEMONIC_CALL)
            ARRAY_PUSH(candidates, at);
    }
    ARRAY_EACH (at, candidates)
        if (map_get(&referenced, MAP_KEY(*at, 0)))
            ARRAY_PUSH(flow->entries, *at);
    ARRAY_SORT(flow->entries, sorted_compare);
}

bool x86_flow_find_function(struct x86_flow *flow, uint64_t elf_addr, struct range *code)
{
    if (!ranges_find(&flow->swept, elf_addr)) {
        if (code->end - code->start > MAX_SWEEP_BYTES - flow->swept_bytes)
            return false;
        flow->swept_bytes += code->end - code->start;
        ranges_add(&flow->swept, code->start, code->end, 0);
        ranges_sort(&flow->swept);
        find_entries(flow, code);
    }
    size_t before = ARRAY_COUNT_THROUGH(flow->entries, elf_addr);
    if (before == 0 || flow->entries.items[before - 1] < code->start)
        return false;
    code->start = flow->entries.items[before - 1];
    if (before < flow->entries.count)
        code->end = MIN(code->end, flow->entries.items[before]);
    return true;
}

static int32_t *saved_at_of(struct frame_state *frame, ZydisRegister name)
{
    for (size_t i = 0; i < COUNT_OF(callee_saved); i++)
        if (callee_saved[i].name == name)
            return &frame->saved_at[i];
    return NULL;
}

static int32_t add_distance(int32_t distance, int64_t bytes)
{
    if (distance == UNKNOWN || llabs(distance + bytes) > MAX_FRAME_BYTES)
        return UNKNOWN;
    return (int32_t)(distance + bytes);
}

static int32_t distance_of(const struct frame_state *frame, ZydisRegister name)
{
    if (name == ZYDIS_REGISTER_RSP)
        return frame->sp;
    return name == ZYDIS_REGISTER_RBP ? frame->fp : UNKNOWN;
}

/* Returns the distance below the CFA that an instruction's first operand points to after the
 * instruction has run, or UNKNOWN. */
static int32_t result_distance(const struct frame_state *frame,
                               const struct x86_instruction *instruction)
{
    const ZydisDecodedOperand *source = &instruction->operands[1];
    int32_t old = distance_of(frame, x86_register_of(&instruction->operands[0]));
    ZydisMnemonic mnemonic = instruction->head.mnemonic;
    if (mnemonic == ZYDIS_MNEMONIC_SUB && source->type == ZYDIS_OPERAND_TYPE_IMMEDIATE)
        return add_distance(old, source->imm.value.s);
    if (mnemonic == ZYDIS_MNEMONIC_ADD && source->type == ZYDIS_OPERAND_TYPE_IMMEDIATE)
        return add_distance(old, -source->imm.value.s);
    if (mnemonic == ZYDIS_MNEMONIC_MOV)
        return distance_of(frame, x86_register_of(source));
    if (mnemonic == ZYDIS_MNEMONIC_LEA && source->mem.index == ZYDIS_REGISTER_NONE)
        return add_distance(distance_of(frame, source->mem.base), -source->mem.disp.value);
    return UNKNOWN;
}

static void overwrite(struct frame_state *frame, ZydisRegister name, int32_t distance)
{
    int32_t *saved_at = saved_at_of(frame, name);
    if (saved_at && *saved_at == 0)
        *saved_at = UNKNOWN;
    if (name == ZYDIS_REGISTER_RSP)
        frame->sp = distance;
    if (name == ZYDIS_REGISTER_RBP)
        frame->fp = distance;
}

static void pop(struct frame_state *frame, ZydisRegister name)
{
    int32_t *saved_at = saved_at_of(frame, name), slot = frame->sp;
    frame->sp = add_distance(frame->sp, -WORD_BYTES);
    overwrite(frame, name, UNKNOWN);
    if (saved_at && slot != UNKNOWN && *saved_at == slot)
        *saved_at = 0;
}

static struct frame_state execute(struct frame_state frame,
                                  const struct x86_instruction *instruction)
{
    frame.elf_addr = instruction->next_addr;
    ZydisRegister first = x86_register_of(&instruction->operands[0]);
    int32_t *saved_at = saved_at_of(&frame, first);
    switch (instruction->head.mnemonic) {
    case ZYDIS_MNEMONIC_CALL:
        return frame;
    case ZYDIS_MNEMONIC_PUSH:
        frame.sp = add_distance(frame.sp, instruction->head.operand_width / 8);
        if (saved_at && *saved_at == 0)
            *saved_at = frame.sp;
        return frame;
    case ZYDIS_MNEMONIC_POP:
        pop(&frame, first);
        return frame;
    case ZYDIS_MNEMONIC_LEAVE:
        frame.sp = frame.fp;
        pop(&frame, ZYDIS_REGISTER_RBP);
        return frame;
    default:
        break;
    }
    int32_t result = result_distance(&frame, instruction);
    for (size_t i = 0; i < instruction->head.operand_count; i++) {
        ZydisRegister name = x86_register_of(&instruction->operands[i]);
        ZydisRegister whole = ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, name);
        if (instruction->operands[i].actions & ZYDIS_OPERAND_ACTION_MASK_WRITE)
            overwrite(&frame, whole, i == 0 && whole == name ? result : UNKNOWN);
    }
    return frame;
}

static bool forget_if_different(int32_t *known, int32_t other)
{
    bool changes = *known != other && *known != UNKNOWN;
    if (changes)
        *known = UNKNOWN;
    return changes;
}

/* Merges the frame state from one path into the state known for the same instruction, keeping only
 * the values on which all paths agree. Returns the merged state, or NULL if nothing has changed. */
static const struct frame_state *merge(struct x86_flow *flow, const struct frame_state *frame,
                                       bool is_return)
{
    uint64_t *number = map_slot(&flow->state_numbers, MAP_KEY(frame->elf_addr, is_return));
    bool changed = *number == 0;
    if (changed) {
        ARRAY_PUSH(flow->states, *frame);
        *number = flow->states.count;
    }
    struct frame_state *known = &flow->states.items[*number - 1];
    changed |= forget_if_different(&known->sp, frame->sp);
    changed |= forget_if_different(&known->fp, frame->fp);
    for (size_t i = 0; i < COUNT_OF(callee_saved); i++)
        changed |= forget_if_different(&known->saved_at[i], frame->saved_at[i]);
    return changed ? known : NULL;
}

/* Returns whether another function may start at the return address of a call. */
static bool may_end_function(const struct x86_flow *flow, uint64_t return_addr)
{
    return return_addr % FUNCTION_ALIGNMENT == 0 || x86_effects(flow->file, return_addr).is_padding;
}

/* Follows every path through flow->function, and records the frame at each instruction. Returns
 * false if an instruction is invalid, or if a path leaves the stack unbalanced. */
static bool trace(struct x86_flow *flow, bool all_calls_return)
{
    flow->states.count = 0;
    map_clear(&flow->state_numbers);
    const struct range *function = &flow->function;
    AUTO_FREE ARRAY(struct frame_state) pending = {0};
    ARRAY_PUSH(pending, (struct frame_state){function->start, .sp = WORD_BYTES, .fp = UNKNOWN});
    while (pending.count > 0) {
        struct frame_state next = pending.items[--pending.count];
        bool is_inside = next.elf_addr >= function->start && next.elf_addr < function->end;
        const struct frame_state *frame = is_inside ? merge(flow, &next, false) : NULL;
        if (!frame)
            continue;
        struct x86_instruction instruction;
        const ZydisDecodedInstruction *head = &instruction.head;
        if (!x86_decode(flow->file, frame->elf_addr, &instruction))
            return false;
        bool popped_return_address = frame->sp != UNKNOWN && frame->sp < WORD_BYTES;
        bool returns_unbalanced = head->mnemonic == ZYDIS_MNEMONIC_RET && frame->sp != WORD_BYTES;
        if (popped_return_address || returns_unbalanced)
            return false;
        next = execute(*frame, &instruction);
        bool is_last_call = !all_calls_return && head->mnemonic == ZYDIS_MNEMONIC_CALL &&
                            may_end_function(flow, next.elf_addr);
        if (!ends_path(head) && !is_last_call)
            ARRAY_PUSH(pending, next);
        if (head->mnemonic == ZYDIS_MNEMONIC_CALL) {
            merge(flow, &next, true);
        } else if (head->raw.imm[0].is_relative) {
            next.elf_addr += (uint64_t)head->raw.imm[0].value.s;
            ARRAY_PUSH(pending, next);
        }
    }
    return true;
}

static bool set_rule(const struct frame_state *frame, struct unwind_rule *rule)
{
    /* The frame pointer is preferred to sp. A callee that pops its own arguments, as V8's functions
     * do, changes sp in a way that this analysis cannot see. */
    bool by_sp = frame->fp == UNKNOWN;
    if (by_sp && frame->sp == UNKNOWN)
        return false;
    rule->cfa = (struct rule_value){.how = RULE_REGISTER,
                                    .base = by_sp ? arch_x86_64.sp : arch_x86_64.fp,
                                    .offset = by_sp ? frame->sp : frame->fp};
    rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = -WORD_BYTES};
    for (size_t i = 0; i < COUNT_OF(callee_saved); i++) {
        if (frame->saved_at[i] == 0)
            continue;
        struct rule_register *saved = &rule->registers[rule->register_count++];
        saved->number = callee_saved[i].number;
        if (frame->saved_at[i] != UNKNOWN)
            saved->value = (struct rule_value){.how = RULE_AT_CFA, .offset = -frame->saved_at[i]};
    }
    return true;
}

bool x86_flow_rule(struct x86_flow *flow, const struct range *function, uint64_t elf_addr,
                   bool is_return, struct unwind_rule *rule)
{
    if (function->start != flow->function.start || function->end != flow->function.end) {
        flow->function = *function;
        /* In stripped code, a path may run past a call that never returns into the next function.
         */
        flow->is_consistent = function->end - function->start <= MAX_FUNCTION_BYTES &&
                              (trace(flow, true) || trace(flow, false));
    }
    uint64_t number = map_get(&flow->state_numbers, MAP_KEY(elf_addr, is_return));
    return flow->is_consistent && number && set_rule(&flow->states.items[number - 1], rule);
}
