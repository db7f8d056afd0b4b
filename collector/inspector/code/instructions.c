#include "collector/inspector/code/instructions.h"

enum {
    X86_DIRECT_CALL = 0xe8,
    X86_INDIRECT_CALL = 0xff,
    X86_DIRECT_CALL_BYTES = 5,
    X86_MAX_INDIRECT_CALL_BYTES = 7, /* Without prefixes. The shortest indirect call has 2 bytes. */
    X86_PLT_ENTRY_BYTES = 16,
    ARM64_PLT_HEADER_BYTES = 32,
};

#define ARM64_RET 0xd65f03c0U
#define ARM64_PUSH_X16_LR 0xa9bf7bf0U /* The PLT's header starts with this instruction. */

bool x86_decode(const struct elf_file *file, uint64_t elf_addr, struct x86_instruction *instruction)
{
    ZydisDecoder decoder;
    if (file->arch == &arch_i386)
        ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LEGACY_32, ZYDIS_STACK_WIDTH_32);
    else
        ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    struct cursor code = elf_file_read(file, elf_addr);
    if (!ZYAN_SUCCESS(ZydisDecoderDecodeFull(&decoder, code.at, code.left, &instruction->head,
                                             instruction->operands)))
        return false;
    instruction->next_addr = elf_addr + instruction->head.length;
    return true;
}

bool x86_decode_after_endbr(const struct elf_file *file, uint64_t elf_addr,
                            struct x86_instruction *instruction)
{
    if (!x86_decode(file, elf_addr, instruction))
        return false;
    ZydisMnemonic mnemonic = instruction->head.mnemonic;
    bool is_endbr = mnemonic == ZYDIS_MNEMONIC_ENDBR32 || mnemonic == ZYDIS_MNEMONIC_ENDBR64;
    return !is_endbr || x86_decode(file, instruction->next_addr, instruction);
}

/* Returns whether a near call with this opcode and length ends at the address. Checking the opcode
 * first saves most of the decoding. Prefixes can be ignored, as the remaining bytes are a call too.
 */
static bool x86_decode_call_before(const struct elf_file *file, uint64_t addr, uint8_t opcode,
                                   size_t length, struct x86_instruction *call)
{
    struct cursor code = elf_file_read(file, addr - length);
    return cursor_u8(&code) == opcode && x86_decode(file, addr - length, call) &&
           call->next_addr == addr && call->head.mnemonic == ZYDIS_MNEMONIC_CALL &&
           call->head.meta.branch_type == ZYDIS_BRANCH_TYPE_NEAR;
}

/* x86 cannot be decoded backwards, so this tries every length that a call can have. */
static bool x86_follows_call(const struct elf_file *file, uint64_t addr, uint64_t *target_addr)
{
    struct x86_instruction call;
    if (x86_decode_call_before(file, addr, X86_DIRECT_CALL, X86_DIRECT_CALL_BYTES, &call) &&
        elf_file_is_executable(file, addr + (uint64_t)call.head.raw.imm[0].value.s)) {
        *target_addr = addr + (uint64_t)call.head.raw.imm[0].value.s;
        return true;
    }
    for (size_t length = 2; length <= X86_MAX_INDIRECT_CALL_BYTES; length++)
        if (x86_decode_call_before(file, addr, X86_INDIRECT_CALL, length, &call))
            return true;
    return false;
}

static bool arm64_follows_call(const struct elf_file *file, uint64_t addr, uint64_t *target_addr)
{
    if (addr % ARM64_INSTRUCTION_BYTES != 0)
        return false;
    uint64_t call_addr = addr - ARM64_INSTRUCTION_BYTES;
    struct cursor code = elf_file_read(file, call_addr);
    uint32_t instruction = cursor_u32(&code);
    bool is_bl = (instruction & 0xfc000000) == 0x94000000;
    /* This also matches the forms of blr with pointer authentication. */
    bool is_blr = (instruction & 0xfefff000) == 0xd63f0000;
    if (is_bl)
        *target_addr = call_addr + arm64_sign_extend(instruction, 26) * ARM64_INSTRUCTION_BYTES;
    return is_bl || is_blr;
}

enum tristate instructions_follow_call(const struct elf_file *file, uint64_t return_addr,
                                       uint64_t *target_addr)
{
    if (!file->arch || !file->has_code)
        return TRISTATE_UNKNOWN;
    if (!elf_file_is_executable(file, return_addr - 1))
        return TRISTATE_NO;
    bool follows = file->arch == &arch_arm64 ? arm64_follows_call(file, return_addr, target_addr)
                                             : x86_follows_call(file, return_addr, target_addr);
    return follows ? TRISTATE_YES : TRISTATE_NO;
}

/* Sets the unwind rule for a function that has only pushed `pushed_words` so far. Returns true. */
static bool set_entry_rule(const struct arch *arch, int pushed_words, struct unwind_rule *rule)
{
    rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = arch->sp};
    if (arch->lr != ARCH_NO_REGISTER) {
        rule->return_address = (struct rule_value){.how = RULE_REGISTER, .base = arch->lr};
    } else {
        rule->cfa.offset = (pushed_words + 1) * arch->word_bytes;
        rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = -arch->word_bytes};
    }
    return true;
}

/* Returns how many words have been pushed when an address in a PLT entry is reached. For lazy
 * binding, a stub pushes its relocation's index and jumps to the PLT's header, which pushes the
 * link map from memory. The header is therefore entered with one word already pushed. */
static int x86_plt_pushed_words(const struct elf_file *file, uint64_t entry_addr, uint64_t addr)
{
    struct x86_instruction instruction;
    bool is_header = x86_decode(file, entry_addr, &instruction) &&
                     instruction.head.mnemonic == ZYDIS_MNEMONIC_PUSH &&
                     instruction.operands[0].type == ZYDIS_OPERAND_TYPE_MEMORY;
    int words = is_header ? 1 : 0;
    for (uint64_t at = entry_addr; at < addr && x86_decode(file, at, &instruction);) {
        words += instruction.head.mnemonic == ZYDIS_MNEMONIC_PUSH;
        at = instruction.next_addr;
    }
    return words;
}

static bool plt_rule(const struct elf_file *file, uint64_t plt_addr, uint64_t addr,
                     struct unwind_rule *rule)
{
    if (file->arch != &arch_arm64) {
        uint64_t entry_addr = addr - (addr - plt_addr) % X86_PLT_ENTRY_BYTES;
        return set_entry_rule(file->arch, x86_plt_pushed_words(file, entry_addr, addr), rule);
    }
    set_entry_rule(file->arch, 0, rule);
    struct cursor header = elf_file_read(file, plt_addr);
    if (addr - plt_addr < ARM64_PLT_HEADER_BYTES)
        for (uint64_t at = plt_addr; at < addr; at += ARM64_INSTRUCTION_BYTES)
            if (cursor_u32(&header) == ARM64_PUSH_X16_LR)
                rule->cfa.offset = 16;
    return true;
}

/* Returns whether an instruction and the next one are "push %rbp; mov %rsp,%rbp". */
static bool x86_sets_up_frame(const struct elf_file *file, const struct x86_instruction *push)
{
    ZydisRegister fp = file->arch == &arch_i386 ? ZYDIS_REGISTER_EBP : ZYDIS_REGISTER_RBP;
    ZydisRegister sp = file->arch == &arch_i386 ? ZYDIS_REGISTER_ESP : ZYDIS_REGISTER_RSP;
    struct x86_instruction move;
    return push->head.mnemonic == ZYDIS_MNEMONIC_PUSH && push->head.length == 1 &&
           x86_register_of(&push->operands[0]) == fp && x86_decode(file, push->next_addr, &move) &&
           move.head.mnemonic == ZYDIS_MNEMONIC_MOV && x86_register_of(&move.operands[0]) == fp &&
           x86_register_of(&move.operands[1]) == sp;
}

/* Sets the unwind rule, and returns true, where the frame pointer does not point to the function's
 * own frame: at a return, and at the two instructions that set up the frame. */
static bool x86_prologue_or_return_rule(const struct elf_file *file, uint64_t addr,
                                        struct unwind_rule *rule)
{
    const struct arch *arch = file->arch;
    struct x86_instruction instruction;
    if (!x86_decode_after_endbr(file, addr, &instruction))
        return false;
    bool is_plain_return = instruction.head.mnemonic == ZYDIS_MNEMONIC_RET &&
                           instruction.head.meta.branch_type == ZYDIS_BRANCH_TYPE_NEAR &&
                           instruction.head.operand_count_visible == 0;
    if (is_plain_return || x86_sets_up_frame(file, &instruction))
        return set_entry_rule(arch, 0, rule);
    if (!x86_decode(file, addr - 1, &instruction) || !x86_sets_up_frame(file, &instruction))
        return false;
    struct rule_register *saved = &rule->registers[rule->register_count++];
    saved->number = arch->fp;
    saved->value = (struct rule_value){.how = RULE_AT_CFA, .offset = -2 * arch->word_bytes};
    return set_entry_rule(arch, 1, rule);
}

const struct elf_section *instructions_plt_at(const struct elf_file *file, uint64_t elf_addr)
{
    ARRAY_EACH (section, file->sections)
        if (elf_addr - section->header.sh_addr < section->header.sh_size &&
            elf_section_is_plt(section))
            return section;
    return NULL;
}

bool instructions_rule(const struct elf_file *file, uint64_t elf_addr, struct unwind_rule *rule)
{
    if (!file->arch || !file->has_code)
        return false;
    const struct elf_section *plt = instructions_plt_at(file, elf_addr);
    if (plt)
        return plt_rule(file, plt->header.sh_addr, elf_addr, rule);
    if (file->arch != &arch_arm64)
        return x86_prologue_or_return_rule(file, elf_addr, rule);
    struct cursor code = elf_file_read(file, elf_addr);
    return cursor_u32(&code) == ARM64_RET && set_entry_rule(file->arch, 0, rule);
}
