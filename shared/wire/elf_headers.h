/* Reads the header tables of an ELF file. The agent links no ELF library, and needs only these. */
#pragma once
#include <elf.h>
#include <stdbool.h>

#include "shared/base/files.h"

/* The headers of a 32-bit file are widened. A table that cannot be read is empty. */
struct elf_headers {
    Elf64_Ehdr file;
    ARRAY(Elf64_Phdr) segments;
    ARRAY(Elf64_Shdr) sections;
    char *section_names; /* Use elf_headers_section_name. */
    size_t section_name_bytes;
};

bool elf_has_magic(struct file_part part);

/* Reads the file header and the segments into a struct of zeroes. Fails if the file is not ELF. */
bool elf_headers_read(struct elf_headers *headers, struct file_part part);
/* Adds the sections and their names. */
void elf_headers_read_sections(struct elf_headers *headers, struct file_part part);
void elf_headers_deinit(struct elf_headers *headers);

/* Returns "" if the name cannot be read. */
const char *elf_headers_section_name(const struct elf_headers *headers, const Elf64_Shdr *section);

/* Returns the file offset that a segment had in the original binary, given its header in a debug
 * file and the original end of the segment before it. objcopy --only-keep-debug rewrites the
 * offsets. The original can be recomputed, because a linker gives each segment the first free
 * offset that equals its address modulo its alignment. */
static inline uint64_t elf_original_offset(const Elf64_Phdr *segment, uint64_t free_offset)
{
    return free_offset + (segment->p_vaddr - free_offset) % MAX(segment->p_align, 1);
}
