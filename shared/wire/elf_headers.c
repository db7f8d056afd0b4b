#include "shared/wire/elf_headers.h"

enum {
    MAX_HEADERS = 4096,
    MAX_NAME_BYTES = 65536,
};

static bool is_wide(const struct elf_headers *headers)
{
    return headers->file.e_ident[EI_CLASS] == ELFCLASS64;
}

/* Returns a table that the caller frees. Sets *count to 0 if it cannot be read. */
static void *read_table(struct file_part part, uint64_t file_offset, size_t *count,
                        size_t entry_bytes)
{
    *count = MIN(*count, MAX_HEADERS);
    void *table = memory_zeroed(*count + 1, entry_bytes);
    if (!file_part_read(part, table, *count * entry_bytes, file_offset))
        *count = 0;
    return table;
}

static void widen_file_header(Elf64_Ehdr *file)
{
    Elf32_Ehdr narrow;
    memcpy(&narrow, file, sizeof narrow);
    file->e_phoff = narrow.e_phoff;
    file->e_phnum = narrow.e_phnum;
    file->e_shoff = narrow.e_shoff;
    file->e_shnum = narrow.e_shnum;
    file->e_shentsize = narrow.e_shentsize;
    file->e_shstrndx = narrow.e_shstrndx;
}

static Elf64_Phdr widen_segment(const Elf32_Phdr *s)
{
    return (Elf64_Phdr){s->p_type,  s->p_flags,  s->p_offset, s->p_vaddr,
                        s->p_paddr, s->p_filesz, s->p_memsz,  s->p_align};
}

static Elf64_Shdr widen_section(const Elf32_Shdr *s)
{
    return (Elf64_Shdr){s->sh_name, s->sh_type, s->sh_flags, s->sh_addr,      s->sh_offset,
                        s->sh_size, s->sh_link, s->sh_info,  s->sh_addralign, s->sh_entsize};
}

bool elf_has_magic(struct file_part part)
{
    char magic[SELFMAG];
    return file_part_read(part, magic, SELFMAG, 0) && memcmp(magic, ELFMAG, SELFMAG) == 0;
}

bool elf_headers_read(struct elf_headers *headers, struct file_part part)
{
    Elf64_Ehdr *file = &headers->file;
    if (!file_part_read(part, file, sizeof *file, 0) || memcmp(file->e_ident, ELFMAG, SELFMAG) != 0)
        return false;
    bool wide = is_wide(headers);
    if (!wide)
        widen_file_header(file);
    size_t count = file->e_phnum;
    AUTO_FREE void *table =
        read_table(part, file->e_phoff, &count, wide ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr));
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(headers->segments,
                   wide ? ((Elf64_Phdr *)table)[i] : widen_segment((Elf32_Phdr *)table + i));
    return true;
}

void elf_headers_read_sections(struct elf_headers *headers, struct file_part part)
{
    const Elf64_Ehdr *file = &headers->file;
    bool wide = is_wide(headers);
    size_t count = file->e_shnum;
    AUTO_FREE void *table =
        read_table(part, file->e_shoff, &count, wide ? sizeof(Elf64_Shdr) : sizeof(Elf32_Shdr));
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(headers->sections,
                   wide ? ((Elf64_Shdr *)table)[i] : widen_section((Elf32_Shdr *)table + i));
    if (file->e_shstrndx >= count)
        return;
    const Elf64_Shdr *names = &headers->sections.items[file->e_shstrndx];
    size_t size = MIN(names->sh_size, MAX_NAME_BYTES);
    headers->section_names = memory_zeroed(size + 1, 1);
    if (file_part_read(part, headers->section_names, size, names->sh_offset))
        headers->section_name_bytes = size;
}

void elf_headers_deinit(struct elf_headers *headers)
{
    ARRAY_FREE(headers->segments);
    ARRAY_FREE(headers->sections);
    free(headers->section_names);
}

const char *elf_headers_section_name(const struct elf_headers *headers, const Elf64_Shdr *section)
{
    bool is_valid = section->sh_name < headers->section_name_bytes;
    return is_valid ? headers->section_names + section->sh_name : "";
}
