#include "collector/inspector/code/plt.h"

#include "collector/inspector/code/instructions.h"
#include "shared/base/map.h"

enum {
    X86_STUB_BYTES = 16,
    X86_SHORT_STUB_BYTES = 8,
};

#define ARM64_BTI_C 0xd503245fU
#define ARM64_BR_X17 0xd61f0220U

struct search {
    const struct elf_file *file;
    struct plt_stubs *stubs;
    struct map by_slot; /* Maps the address of a GOT slot to the index + 1 of its stub. */
};

static void add_stub(struct search *search, uint64_t start_addr, uint64_t end_addr,
                     uint64_t slot_addr)
{
    ARRAY_PUSH(search->stubs->list,
               (struct plt_stub){.start = start_addr, .size = end_addr - start_addr});
    map_put(&search->by_slot, MAP_KEY(slot_addr, 0), search->stubs->list.count);
}

/* Decodes the jump with which a stub starts, and returns the address of the GOT slot that it reads.
 * Returns 0 if the code is not a stub. */
static uint64_t x86_decode_stub(const struct elf_file *file, uint64_t stub_addr, uint64_t got_addr,
                                struct x86_instruction *jump)
{
    if (!x86_decode_after_endbr(file, stub_addr, jump))
        return 0;
    /* mold's stubs first load the relocation's index into r11. */
    if (jump->head.mnemonic == ZYDIS_MNEMONIC_MOV && !x86_decode(file, jump->next_addr, jump))
        return 0;
    const ZydisDecodedOperand *slot = &jump->operands[0];
    if (jump->head.mnemonic != ZYDIS_MNEMONIC_JMP || slot->type != ZYDIS_OPERAND_TYPE_MEMORY)
        return 0;
    uint64_t displacement = (uint64_t)slot->mem.disp.value;
    if (slot->mem.base == ZYDIS_REGISTER_RIP)
        return jump->next_addr + displacement;
    if (slot->mem.base ==
        ZYDIS_REGISTER_EBX) /* Position-independent i386 code keeps the GOT there. */
        return (uint32_t)(got_addr + displacement);
    return slot->mem.base == ZYDIS_REGISTER_NONE ? (uint32_t)displacement : 0;
}

static void x86_find_stubs(struct search *search, uint64_t addr, uint64_t end_addr)
{
    const struct elf_file *file = search->file;
    const struct elf_section *got =
        elf_file_section(file, ".got.plt") ?: elf_file_section(file, ".got");
    while (addr < end_addr) {
        struct x86_instruction jump, next;
        uint64_t slot_addr = x86_decode_stub(file, addr, got ? got->header.sh_addr : 0, &jump);
        /* A stub that is bound at load time may consist of only the jump and a nop. */
        bool is_short = slot_addr && x86_decode(file, jump.next_addr, &next) &&
                        next.head.mnemonic == ZYDIS_MNEMONIC_NOP &&
                        next.next_addr == addr + X86_SHORT_STUB_BYTES;
        uint64_t size = is_short ? X86_SHORT_STUB_BYTES : X86_STUB_BYTES;
        if (slot_addr)
            add_stub(search, addr, addr + size, slot_addr);
        addr += MIN(size, end_addr - addr);
    }
}

/* A stub has the form "[bti c]; adrp x16, PAGE; ldr x17, [x16, OFFSET]; ...; br x17". */
static void arm64_find_stubs(struct search *search, uint64_t addr, struct cursor code)
{
    uint64_t start_addr = 0, slot_addr = 0;
    for (uint32_t previous = 0; code.left > 0; addr += ARM64_INSTRUCTION_BYTES) {
        uint32_t instruction = cursor_u32(&code);
        bool is_adrp_x16 = (instruction & 0x9f00001f) == 0x90000010;
        bool is_ldr_x17 = (instruction & 0xffc003ff) == 0xf9400211;
        if (is_adrp_x16) {
            uint32_t pages = (instruction >> 5 & 0x7ffff) << 2 | (instruction >> 29 & 3);
            slot_addr = (addr & ~UINT64_C(0xfff)) + (arm64_sign_extend(pages, 21) << 12);
            start_addr = previous == ARM64_BTI_C ? addr - ARM64_INSTRUCTION_BYTES : addr;
        } else if (is_ldr_x17) {
            slot_addr += (instruction >> 10 & 0xfff) * sizeof(uint64_t);
        } else if (instruction == ARM64_BR_X17 && start_addr) {
            add_stub(search, start_addr, addr + ARM64_INSTRUCTION_BYTES, slot_addr);
            start_addr = 0;
        }
        previous = instruction;
    }
}

static const char *symbol_name(const struct elf_file *file, size_t table_index, size_t i)
{
    GElf_Sym entry;
    if (table_index >= file->sections.count ||
        !gelf_getsym(elf_getdata(file->sections.items[table_index].handle, NULL), (int)i, &entry))
        return NULL;
    return elf_strptr(file->elf, file->sections.items[table_index].header.sh_link, entry.st_name);
}

static void apply_relocations(struct search *search, const struct elf_section *table)
{
    const struct elf_file *file = search->file;
    Elf_Data *data = elf_getdata(table->handle, NULL);
    bool has_addend = table->header.sh_type == SHT_RELA;
    GElf_Rela relocation; /* A GElf_Rel has the same fields, except for the addend at the end. */
    for (int i = 0; has_addend ? gelf_getrela(data, i, &relocation) != NULL
                               : gelf_getrel(data, i, (GElf_Rel *)&relocation) != NULL;
         i++) {
        uint64_t number = map_get(&search->by_slot, MAP_KEY(relocation.r_offset, 0));
        if (number == 0)
            continue;
        struct plt_stub *stub = &search->stubs->list.items[number - 1];
        if (GELF_R_SYM(relocation.r_info) != STN_UNDEF) {
            stub->name = symbol_name(file, table->header.sh_link, GELF_R_SYM(relocation.r_info));
        } else if (has_addend) {
            stub->resolver_addr = (uint64_t)relocation.r_addend;
        } else { /* A REL relocation keeps its addend in the slot. */
            struct cursor slot = elf_file_read(file, relocation.r_offset);
            stub->resolver_addr = cursor_uint(&slot, file->arch->word_bytes);
        }
    }
}

void plt_find_stubs(const struct elf_file *file, struct plt_stubs *stubs)
{
    struct search search = {.file = file, .stubs = stubs};
    ARRAY_EACH (section, file->sections) {
        if (!file->arch || !elf_section_is_plt(section))
            continue;
        uint64_t addr = section->header.sh_addr;
        struct cursor rest = elf_file_read(file, addr);
        struct cursor code = cursor_split(&rest, section->header.sh_size);
        if (file->arch == &arch_arm64)
            arm64_find_stubs(&search, addr, code);
        else
            x86_find_stubs(&search, addr, addr + code.left);
    }
    ARRAY_EACH (section, file->sections)
        if ((section->header.sh_type == SHT_RELA || section->header.sh_type == SHT_REL) &&
            (section->header.sh_flags & SHF_ALLOC))
            apply_relocations(&search, section);
    map_deinit(&search.by_slot);
}
