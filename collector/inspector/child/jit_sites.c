#include "collector/inspector/child/jit_sites.h"

#include "collector/inspector/cfi/cfi.h"
#include "collector/inspector/protocol.h"

#define SECTION_NAMES "\0.shstrtab\0.eh_frame"
/* The table refers to code before itself, so it is given an address far from 0. */
#define TABLE_ADDR (UINT64_C(1) << 32)

struct wrapper {
    Elf64_Ehdr header;
    Elf64_Shdr sections[3];
    char names[sizeof SECTION_NAMES];
};

/* libdw reads CFI only from an ELF file, so this makes one that holds nothing else. */
static struct elf_file *wrap_table(struct cursor table, uint16_t elf_machine)
{
    struct wrapper wrapper = {
        .header = {.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB,
                               EV_CURRENT},
                   .e_type = ET_DYN,
                   .e_machine = elf_machine,
                   .e_version = EV_CURRENT,
                   .e_shoff = offsetof(struct wrapper, sections),
                   .e_ehsize = sizeof(Elf64_Ehdr),
                   .e_shentsize = sizeof(Elf64_Shdr),
                   .e_shnum = COUNT_OF(wrapper.sections),
                   .e_shstrndx = 1},
        .sections[1] = {.sh_name = 1,
                        .sh_type = SHT_STRTAB,
                        .sh_offset = offsetof(struct wrapper, names),
                        .sh_size = sizeof SECTION_NAMES},
        .sections[2] = {.sh_name = 1 + sizeof ".shstrtab",
                        .sh_type = SHT_PROGBITS,
                        .sh_flags = SHF_ALLOC,
                        .sh_addr = TABLE_ADDR,
                        .sh_offset = sizeof wrapper,
                        .sh_size = table.left},
        .names = SECTION_NAMES,
    };
    if (elf_machine == EM_386)
        return NULL; /* Its tables would need a 32-bit file. */
    struct buffer file = {0};
    buffer_append(&file, &wrapper, sizeof wrapper);
    buffer_append(&file, table.at, table.left);
    return elf_file_adopt(file.data, file.size);
}

void jit_sites_write(struct buffer *out, struct cursor in)
{
    uint16_t elf_machine = (uint16_t)cursor_varint(&in);
    OWNED(elf_file) file = wrap_table(cursor_split(&in, cursor_varint(&in)), elf_machine);
    SCOPED(cfi) cfi = {0};
    if (file)
        cfi_read_eh_frame(&cfi, file);
    /* Runtimes disagree about where the code lies relative to the table, but the table always
     * starts with the start of the function. */
    bool has_table = cfi.functions.list.count > 0;
    uint64_t start = has_table ? cfi.functions.list.items[0].start : 0;
    for (int32_t rule_count = 0; in.left > 0;) {
        struct code_site site = {cursor_varint(&in), .call_target = SITE_NO_OFFSET};
        site.is_return = cursor_u8(&in);
        struct unwind_rule rule;
        memset(&rule, 0, sizeof rule);
        bool has_rule = has_table && cfi_rule(&cfi, start + site.offset - site.is_return, &rule);
        site.rule = has_rule ? rule_count++ : -1;
        buffer_append(out, &site, sizeof site);
        if (has_rule)
            protocol_write_rule(out, &rule);
    }
}
