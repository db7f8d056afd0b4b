#include "collector/inspector/code/effects.h"
#include "collector/inspector/code/instructions.h"

/* Returns the DWARF number of a general register of full width, or ARCH_NO_REGISTER. */
static unsigned number_of(const struct arch *arch, ZydisRegister name)
{
    static const uint8_t numbers[] = {0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15};
    if (arch == &arch_i386)
        return name >= ZYDIS_REGISTER_EAX && name <= ZYDIS_REGISTER_EDI ? name - ZYDIS_REGISTER_EAX
                                                                        : ARCH_NO_REGISTER;
    return name >= ZYDIS_REGISTER_RAX && name <= ZYDIS_REGISTER_R15
               ? numbers[name - ZYDIS_REGISTER_RAX]
               : ARCH_NO_REGISTER;
}

/* Returns the register of a memory operand that is a register plus a constant, and for any other
 * operand ARCH_NO_REGISTER. */
static unsigned base_of(const struct arch *arch, const ZydisDecodedOperand *operand)
{
    bool is_plain =
        operand->type == ZYDIS_OPERAND_TYPE_MEMORY && operand->mem.index == ZYDIS_REGISTER_NONE &&
        operand->mem.segment != ZYDIS_REGISTER_FS && operand->mem.segment != ZYDIS_REGISTER_GS;
    return is_plain ? number_of(arch, operand->mem.base) : ARCH_NO_REGISTER;
}

static void add_push(struct effects *effects, const struct arch *arch, unsigned reg)
{
    effects_add(effects, MOVE_STORE, reg, arch->sp, -arch->word_bytes);
    effects_add(effects, MOVE_ADD, arch->sp, arch->sp, -arch->word_bytes);
}

static void add_pop(struct effects *effects, const struct arch *arch, unsigned reg)
{
    if (reg != ARCH_NO_REGISTER)
        effects_add(effects, MOVE_LOAD, reg, arch->sp, 0);
    if (reg != arch->sp)
        effects_add(effects, MOVE_ADD, arch->sp, arch->sp, arch->word_bytes);
}

static void add_mov(struct effects *effects, const struct arch *arch, const ZydisDecodedOperand *to,
                    const ZydisDecodedOperand *from)
{
    unsigned to_reg = number_of(arch, x86_register_of(to));
    unsigned from_reg = number_of(arch, x86_register_of(from));
    if (base_of(arch, to) != ARCH_NO_REGISTER)
        effects_add(effects, MOVE_STORE, from_reg, base_of(arch, to), to->mem.disp.value);
    else if (to_reg != ARCH_NO_REGISTER && from_reg != ARCH_NO_REGISTER)
        effects_add(effects, MOVE_ADD, to_reg, from_reg, 0);
    else if (to_reg != ARCH_NO_REGISTER && base_of(arch, from) != ARCH_NO_REGISTER)
        effects_add(effects, MOVE_LOAD, to_reg, base_of(arch, from), from->mem.disp.value);
}

/* Adds moves only if they describe all that the instruction does to the general registers. */
static void add_moves(struct effects *effects, const struct arch *arch,
                      const struct x86_instruction *instruction)
{
    const ZydisDecodedOperand *first = &instruction->operands[0], *second = first + 1;
    ZydisMnemonic mnemonic = instruction->head.mnemonic;
    if (instruction->head.operand_count == 0 ||
        instruction->head.operand_width != 8 * arch->word_bytes)
        return;
    unsigned reg = number_of(arch, x86_register_of(first));
    switch (mnemonic) {
    case ZYDIS_MNEMONIC_PUSH:
    case ZYDIS_MNEMONIC_PUSHFD:
    case ZYDIS_MNEMONIC_PUSHFQ:
        add_push(effects, arch, mnemonic == ZYDIS_MNEMONIC_PUSH ? reg : ARCH_NO_REGISTER);
        break;
    case ZYDIS_MNEMONIC_POP:
    case ZYDIS_MNEMONIC_POPFD:
    case ZYDIS_MNEMONIC_POPFQ:
        add_pop(effects, arch, mnemonic == ZYDIS_MNEMONIC_POP ? reg : ARCH_NO_REGISTER);
        break;
    case ZYDIS_MNEMONIC_LEAVE:
        effects_add(effects, MOVE_ADD, arch->sp, arch->fp, 0);
        add_pop(effects, arch, arch->fp);
        break;
    case ZYDIS_MNEMONIC_MOV:
        add_mov(effects, arch, first, second);
        break;
    case ZYDIS_MNEMONIC_LEA:
        if (base_of(arch, second) != ARCH_NO_REGISTER)
            effects_add(effects, MOVE_ADD, reg, base_of(arch, second), second->mem.disp.value);
        break;
    case ZYDIS_MNEMONIC_ADD:
    case ZYDIS_MNEMONIC_SUB:
        if (reg != ARCH_NO_REGISTER && second->type == ZYDIS_OPERAND_TYPE_IMMEDIATE)
            effects_add(effects, MOVE_ADD, reg, reg,
                        mnemonic == ZYDIS_MNEMONIC_ADD ? second->imm.value.s
                                                       : -second->imm.value.s);
        break;
    default:
        break;
    }
}

static uint32_t written_registers(const struct arch *arch,
                                  const struct x86_instruction *instruction)
{
    uint32_t written = 0;
    for (size_t i = 0; i < instruction->head.operand_count; i++) {
        const ZydisDecodedOperand *operand = &instruction->operands[i];
        if (!(operand->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE))
            continue;
        unsigned reg =
            number_of(arch, ZydisRegisterGetLargestEnclosing(instruction->head.machine_mode,
                                                             x86_register_of(operand)));
        if (reg != ARCH_NO_REGISTER)
            written |= UINT32_C(1) << reg;
    }
    return written;
}

static enum flow flow_of(const struct x86_instruction *instruction)
{
    const ZydisDecodedInstruction *head = &instruction->head;
    if (head->meta.branch_type == ZYDIS_BRANCH_TYPE_FAR)
        return FLOW_TRAP;
    switch (head->mnemonic) {
    case ZYDIS_MNEMONIC_RET:
        return FLOW_RETURN;
    case ZYDIS_MNEMONIC_CALL:
        return FLOW_CALL;
    case ZYDIS_MNEMONIC_JMP:
        if (head->raw.imm[0].is_relative)
            return FLOW_JUMP;
        return head->attributes & ZYDIS_ATTRIB_IS_RELATIVE ? FLOW_RETURN : FLOW_INDIRECT_JUMP;
    case ZYDIS_MNEMONIC_HLT:
    case ZYDIS_MNEMONIC_INT3:
    case ZYDIS_MNEMONIC_UD0:
    case ZYDIS_MNEMONIC_UD1:
    case ZYDIS_MNEMONIC_UD2:
        return FLOW_TRAP;
    default:
        return head->raw.imm[0].is_relative ? FLOW_BRANCH : FLOW_NEXT;
    }
}

struct effects x86_effects(const struct elf_file *file, uint64_t elf_addr)
{
    struct x86_instruction instruction;
    if (!x86_decode(file, elf_addr, &instruction))
        return (struct effects){.flow = FLOW_TRAP, .length = 1};
    const ZydisDecodedInstruction *head = &instruction.head;
    struct effects effects = {.length = head->length, .flow = flow_of(&instruction)};
    effects.is_padding =
        head->mnemonic == ZYDIS_MNEMONIC_NOP || head->mnemonic == ZYDIS_MNEMONIC_INT3;
    if (head->raw.imm[0].is_relative)
        effects.target_addr = instruction.next_addr + (uint64_t)head->raw.imm[0].value.s;
    /* 32-bit code learns its own address by calling the next instruction. */
    if (file->arch == &arch_i386 && effects.flow == FLOW_CALL &&
        effects.target_addr == instruction.next_addr) {
        effects.flow = FLOW_NEXT;
        add_push(&effects, file->arch, ARCH_NO_REGISTER);
    } else if (effects.flow != FLOW_CALL && effects.flow != FLOW_RETURN) {
        add_moves(&effects, file->arch, &instruction);
        if (effects.move_count == 0)
            effects.overwritten = written_registers(file->arch, &instruction);
    }
    return effects;
}
