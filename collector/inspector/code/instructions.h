/* Decodes machine code, to recognise calls and the few places whose unwind rule follows from the
 * instruction alone. Zydis decodes x86. arm64 instructions have a fixed width, so masks suffice. */
#pragma once
#include <Zydis/Zydis.h>

#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

#define ARM64_INSTRUCTION_BYTES 4

struct x86_instruction {
    ZydisDecodedInstruction head;
    ZydisDecodedOperand operands[ZYDIS_MAX_OPERAND_COUNT];
    uint64_t next_addr;
};

/* Decodes one instruction of an i386 or x86-64 file. Returns false if there is no valid one. */
bool x86_decode(const struct elf_file *file, uint64_t elf_addr,
                struct x86_instruction *instruction);
/* Like x86_decode, but skips an endbr32 or endbr64 at the address. */
bool x86_decode_after_endbr(const struct elf_file *file, uint64_t elf_addr,
                            struct x86_instruction *instruction);

/* Returns the register that an operand names, or ZYDIS_REGISTER_NONE for any other operand. */
static inline ZydisRegister x86_register_of(const ZydisDecodedOperand *operand)
{
    return operand->type == ZYDIS_OPERAND_TYPE_REGISTER ? operand->reg.value : ZYDIS_REGISTER_NONE;
}

/* Returns the signed number in the lowest bits of an arm64 instruction's field. */
static inline uint64_t arm64_sign_extend(uint32_t field, unsigned bits)
{
    uint64_t sign = UINT64_C(1) << (bits - 1);
    return ((field & (2 * sign - 1)) ^ sign) - sign;
}

/* Returns whether a call ends at the address. For a direct call it also sets target_addr. */
enum tristate instructions_follow_call(const struct elf_file *file, uint64_t return_addr,
                                       uint64_t *target_addr);

/* Returns the PLT section that holds the address, or NULL. */
const struct elf_section *instructions_plt_at(const struct elf_file *file, uint64_t elf_addr);

/* Fills a zeroed rule for the instruction that is about to run at the address. Returns false unless
 * that instruction is in a PLT, sets up a frame pointer, or returns. */
bool instructions_rule(const struct elf_file *file, uint64_t elf_addr, struct unwind_rule *rule);
