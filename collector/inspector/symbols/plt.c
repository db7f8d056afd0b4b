#include "collector/inspector/symbols/plt.h"

#include "collector/inspector/code/instructions.h"
#include "shared/base/map.h"

#define X86_STUB_BYTES 16
#define X86_SHORT_STUB_BYTES 8
#define ARM64_BTI_C 0xd503245fU
#define ARM64_BR_X17 0xd61f0220U

struct search {
    const struct elf_file *file;
    struct symbols *symbols;
    ARRAY(struct symbol) stubs; /* A stub has no name until its relocation is found. */
    struct map by_slot;         /* Maps the address of a GOT slot to the index + 1 of its stub. */
};

static void add_stub(struct search *search, uint64_t addr, uint64_t size, uint64_t slot_addr)
{
    ARRAY_PUSH(search->stubs, (struct symbol){.start = addr, .size = size, .is_plt_stub = true});
    map_put(&search->by_slot, MAP_KEY(slot_addr, 0), search->stubs.count);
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
    if (slot->mem.base == ZYDIS_REGISTER_EBX) /* i386 PIC keeps the GOT's address in ebx. */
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
            add_stub(search, addr, size, slot_addr);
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
            add_stub(search, start_addr, addr + ARM64_INSTRUCTION_BYTES - start_addr, slot_addr);
            start_addr = 0;
        }
        previous = instruction;
    }
}

/* Names a stub after the ifunc that it calls, or else after that ifunc's resolver. lld may have
 * moved the ifunc's symbol from the resolver to the stub. */
static void name_after_ifunc(const struct symbols *symbols, struct symbol *stub,
                             uint64_t resolver_addr)
{
    const struct symbol *target = symbols_find(symbols, resolver_addr);
    if (!target || target->start != resolver_addr)
        return;
    const struct symbol *moved = symbols_find(symbols, stub->start);
    if (!target->is_ifunc && moved && moved->start == stub->start)
        target = moved;
    stub->name = target->name;
    stub->name_length = target->name_length;
}

static bool read_relocation(const struct elf_section *table, Elf_Data *data, int i, GElf_Rela *out)
{
    if (table->header.sh_type == SHT_RELA)
        return gelf_getrela(data, i, out);
    return gelf_getrel(data, i, (GElf_Rel *)out); /* The fields before the addend are the same. */
}

static void apply_relocations(struct search *search, const struct elf_section *table)
{
    const struct elf_file *file = search->file;
    Elf_Data *data = elf_getdata(table->handle, NULL);
    GElf_Rela relocation = {0};
    for (int i = 0; read_relocation(table, data, i, &relocation); i++) {
        uint64_t number = map_get(&search->by_slot, MAP_KEY(relocation.r_offset, 0));
        if (number == 0 || number > search->stubs.count)
            continue;
        struct symbol *stub = &search->stubs.items[number - 1];
        if (GELF_R_SYM(relocation.r_info) == STN_UNDEF) {
            struct cursor slot = elf_file_read(file, relocation.r_offset);
            if (table->header.sh_type == SHT_REL) /* This kind keeps its addend in the slot. */
                relocation.r_addend = (int64_t)cursor_uint(&slot, file->arch->word_bytes);
            name_after_ifunc(search->symbols, stub, (uint64_t)relocation.r_addend);
        } else if (table->header.sh_link < file->sections.count) {
            const struct elf_section *names = &file->sections.items[table->header.sh_link];
            GElf_Sym entry;
            if (gelf_getsym(elf_getdata(names->handle, NULL), (int)GELF_R_SYM(relocation.r_info),
                            &entry))
                stub->name = elf_strptr(file->elf, names->header.sh_link, entry.st_name);
            stub->name_length = stub->name ? (uint32_t)strlen(stub->name) : 0;
        }
    }
}

void plt_add_stubs(struct symbols *symbols, const struct elf_file *file)
{
    struct search search = {.file = file, .symbols = symbols};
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
    ARRAY_EACH (stub, search.stubs) {
        if (!stub->name)
            continue;
        ranges_add(&symbols->stubs, stub->start, stub->start + stub->size, symbols->list.count);
        ARRAY_PUSH(symbols->list, *stub);
    }
    ranges_sort(&symbols->stubs);
    ARRAY_FREE(search.stubs);
    map_deinit(&search.by_slot);
}
