#include "collector/inspector/code/instructions.h"

#include "shared/base/text.h"

enum {
    X86_CALL = 0xe8,
    X86_CALL_BYTES = 5,
    X86_LONGEST_INDIRECT_CALL = 7, /* Without prefixes. */
    X86_PLT_ENTRY_BYTES = 16,
    X86_SHORT_PLT_ENTRY_BYTES = 8,
    ARM64_INSTRUCTION_BYTES = 4,
    ARM64_PLT_HEADER_BYTES = 32,
};

#define ARM64_RET 0xd65f03c0U
#define ARM64_BTI_C 0xd503245fU
#define ARM64_PUSH_X16_LR 0xa9bf7bf0U /* Begins the PLT's header. */

/* Consumes the bytes of a string literal if the code starts with them. */
#define SKIP(code, literal) skip(code, literal, sizeof(literal) - 1)

static bool skip(struct cursor *code, const char *bytes, size_t size)
{
    return code->left >= size && memcmp(code->at, bytes, size) == 0 && cursor_take(code, size);
}

static bool skip_endbr(struct cursor *code)
{
    return SKIP(code, "\xf3\x0f\x1e\xfa") || SKIP(code, "\xf3\x0f\x1e\xfb");
}

static uint64_t read_displacement(struct cursor *code)
{
    return (uint64_t)(int64_t)(int32_t)cursor_u32(code);
}

static uint64_t signed_field(uint32_t bits, unsigned width)
{
    uint64_t sign = UINT64_C(1) << (width - 1);
    return ((bits & (2 * sign - 1)) ^ sign) - sign;
}

/* The length of `call r/m` (FF /2), or 0 if the code starts with something else. */
static size_t x86_indirect_call_bytes(struct cursor code)
{
    uint8_t opcode = cursor_u8(&code), modrm = cursor_u8(&code);
    if (opcode != 0xff || (modrm >> 3 & 7) != 2)
        return 0;
    unsigned mode = modrm >> 6, base = modrm & 7;
    if (mode == 3)
        return 2;
    bool has_sib = base == 4;
    if (has_sib)
        base = cursor_u8(&code) & 7;
    size_t displacement_bytes = mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0;
    return 2 + has_sib + displacement_bytes;
}

static bool x86_follows_call(const struct elf_file *file, uint64_t addr, uint64_t *target_addr)
{
    struct cursor code = elf_file_read(file, addr - X86_CALL_BYTES);
    if (cursor_u8(&code) == X86_CALL) {
        uint64_t target = addr + read_displacement(&code);
        if (elf_file_is_executable(file, target)) {
            *target_addr = target;
            return true;
        }
    }
    for (size_t length = 2; length <= X86_LONGEST_INDIRECT_CALL; length++)
        if (x86_indirect_call_bytes(elf_file_read(file, addr - length)) == length)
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
    if ((instruction & 0xfc000000) == 0x94000000) { /* bl */
        *target_addr = call_addr + signed_field(instruction, 26) * ARM64_INSTRUCTION_BYTES;
        return true;
    }
    return (instruction & 0xfefff000) == 0xd63f0000; /* blr, plain or authenticating */
}

enum site_answer instructions_follow_call(const struct elf_file *file, uint64_t return_addr,
                                          uint64_t *target_addr)
{
    if (!file->arch || !file->has_code)
        return SITE_UNKNOWN;
    if (!elf_file_is_executable(file, return_addr - 1))
        return SITE_NO;
    bool follows = file->arch == &arch_arm64 ? arm64_follows_call(file, return_addr, target_addr)
                                             : x86_follows_call(file, return_addr, target_addr);
    return follows ? SITE_YES : SITE_NO;
}

/* The rule for a function that has pushed some words since it was called. */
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

/* Lazy binding pushes the relocation's index in the stub, and the link map in the PLT's header. */
static int x86_plt_pushes(const struct elf_file *file, uint64_t entry_addr, uint64_t addr)
{
    struct cursor entry = elf_file_read(file, entry_addr);
    struct cursor done = cursor_split(&entry, addr - entry_addr), whole = done;
    whole.left += entry.left;
    int pushes = SKIP(&whole, "\xff\x35") || SKIP(&whole, "\xff\xb3");
    for (;;) {
        if (SKIP(&done, "\x68") || SKIP(&done, "\xff\x35") || SKIP(&done, "\xff\xb3")) {
            cursor_u32(&done);
            pushes++;
        } else if (SKIP(&done, "\x41\x53")) { /* mold passes the index in r11. */
            pushes++;
        } else if (SKIP(&done, "\xff\x25") || SKIP(&done, "\xff\xa3")) {
            cursor_u32(&done);
        } else if (!skip_endbr(&done)) {
            return pushes;
        }
    }
}

static bool plt_rule(const struct elf_file *file, uint64_t plt_addr, uint64_t addr,
                     struct unwind_rule *rule)
{
    if (file->arch != &arch_arm64) {
        uint64_t entry_addr = addr - (addr - plt_addr) % X86_PLT_ENTRY_BYTES;
        return set_entry_rule(file->arch, x86_plt_pushes(file, entry_addr, addr), rule);
    }
    set_entry_rule(file->arch, 0, rule);
    struct cursor header = elf_file_read(file, plt_addr);
    if (addr - plt_addr < ARM64_PLT_HEADER_BYTES)
        for (uint64_t at = plt_addr; at < addr; at += ARM64_INSTRUCTION_BYTES)
            if (cursor_u32(&header) == ARM64_PUSH_X16_LR)
                rule->cfa.offset = 16;
    return true;
}

/* push %rbp; mov %rsp,%rbp, in either encoding. */
static bool x86_sets_frame_up(const struct arch *arch, struct cursor code)
{
    return SKIP(&code, "\x55") && (arch->word_bytes == 4 || SKIP(&code, "\x48")) &&
           (SKIP(&code, "\x89\xe5") || SKIP(&code, "\x8b\xec"));
}

static bool x86_frame_edge_rule(const struct elf_file *file, uint64_t addr,
                                struct unwind_rule *rule)
{
    const struct arch *arch = file->arch;
    struct cursor code = elf_file_read(file, addr);
    if (SKIP(&code, "\xc3") || SKIP(&code, "\xf3\xc3"))
        return set_entry_rule(arch, 0, rule);
    skip_endbr(&code);
    if (x86_sets_frame_up(arch, code))
        return set_entry_rule(arch, 0, rule);
    if (!x86_sets_frame_up(arch, elf_file_read(file, addr - 1)))
        return false;
    struct rule_register *saved = &rule->registers[rule->register_count++];
    saved->number = arch->fp;
    saved->value = (struct rule_value){.how = RULE_AT_CFA, .offset = -2 * arch->word_bytes};
    return set_entry_rule(arch, 1, rule);
}

bool instructions_rule(const struct elf_file *file, uint64_t elf_addr, struct unwind_rule *rule)
{
    if (!file->arch || !file->has_code)
        return false;
    ARRAY_EACH (section, file->sections)
        if (elf_addr - section->header.sh_addr < section->header.sh_size &&
            instructions_is_plt(section))
            return plt_rule(file, section->header.sh_addr, elf_addr, rule);
    if (file->arch != &arch_arm64)
        return x86_frame_edge_rule(file, elf_addr, rule);
    struct cursor code = elf_file_read(file, elf_addr);
    return cursor_u32(&code) == ARM64_RET && set_entry_rule(file->arch, 0, rule);
}

bool instructions_is_plt(const struct elf_section *section)
{
    return elf_section_is_code(section) &&
           (text_starts_with(section->name, ".plt") || strcmp(section->name, ".iplt") == 0);
}

/* Decodes the jump that begins a stub, and leaves the cursor after it. Returns 0 for other code. */
static uint64_t x86_stub_slot(const struct elf_file *file, struct cursor *code, uint64_t stub_addr,
                              uint64_t got_addr)
{
    const uint8_t *start = code->at;
    skip_endbr(code);
    if (SKIP(code, "\x41\xbb")) /* mold: mov $index,%r11d */
        cursor_u32(code);
    SKIP(code, "\xf2");         /* bnd */
    if (SKIP(code, "\xff\xa3")) /* i386 PIC: relative to the GOT, in ebx */
        return (uint32_t)(got_addr + cursor_u32(code));
    if (!SKIP(code, "\xff\x25"))
        return 0;
    if (file->arch == &arch_i386)
        return cursor_u32(code);
    uint64_t displacement = read_displacement(code);
    return stub_addr + (uint64_t)(code->at - start) + displacement;
}

static void x86_each_stub(const struct elf_file *file, struct cursor code, uint64_t addr,
                          plt_visitor *visit, void *context)
{
    const struct elf_section *got = elf_file_section(file, ".got.plt");
    if (!got)
        got = elf_file_section(file, ".got");
    while (code.left > 0) {
        struct cursor rest = code;
        uint64_t slot_addr = x86_stub_slot(file, &rest, addr, got ? got->header.sh_addr : 0);
        /* Stubs that are bound at load time may be just the jump and a two-byte nop. */
        bool is_short = slot_addr && SKIP(&rest, "\x66\x90") &&
                        code.left - rest.left == X86_SHORT_PLT_ENTRY_BYTES;
        size_t size = is_short ? X86_SHORT_PLT_ENTRY_BYTES : X86_PLT_ENTRY_BYTES;
        if (slot_addr)
            visit(context, addr, addr + size, slot_addr);
        cursor_take(&code, size);
        addr += size;
    }
}

/* A stub is [bti c]; adrp x16, PAGE; ldr x17, [x16, OFFSET]; ...; br x17. */
static void arm64_each_stub(struct cursor code, uint64_t addr, plt_visitor *visit, void *context)
{
    uint64_t start_addr = 0, slot_addr = 0;
    for (uint32_t previous = 0; code.left > 0; addr += ARM64_INSTRUCTION_BYTES) {
        uint32_t instruction = cursor_u32(&code);
        if ((instruction & 0x9f00001f) == 0x90000010) {
            uint32_t pages = (instruction >> 5 & 0x7ffff) << 2 | (instruction >> 29 & 3);
            slot_addr = (addr & ~UINT64_C(0xfff)) + (signed_field(pages, 21) << 12);
            start_addr = previous == ARM64_BTI_C ? addr - ARM64_INSTRUCTION_BYTES : addr;
        } else if ((instruction & 0xffc003ff) == 0xf9400211) {
            slot_addr += (instruction >> 10 & 0xfff) * sizeof(uint64_t);
        } else if (instruction == 0xd61f0220 && start_addr) {
            visit(context, start_addr, addr + ARM64_INSTRUCTION_BYTES, slot_addr);
            start_addr = 0;
        }
        previous = instruction;
    }
}

void instructions_each_plt_stub(const struct elf_file *file, const struct elf_section *plt,
                                plt_visitor *visit, void *context)
{
    struct cursor rest = elf_file_read(file, plt->header.sh_addr);
    struct cursor code = cursor_split(&rest, plt->header.sh_size);
    if (file->arch == &arch_arm64)
        arm64_each_stub(code, plt->header.sh_addr, visit, context);
    else if (file->arch)
        x86_each_stub(file, code, plt->header.sh_addr, visit, context);
}
