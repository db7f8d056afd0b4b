/* One ELF file or symbol list in memory, with its segments and sections.
 *
 * A "file offset" is an offset in the file that ran, even if this is its separate debug file. An
 * "ELF address" is the address that the linker assigned, which symbols and DWARF use. A kernel
 * module is not linked yet, so its code sections are given addresses here, at the same distances
 * from each other as the kernel puts them. */
#pragma once
#include <elfutils/libdw.h>
#include <gelf.h>

#include "collector/inspector/elf/ranges.h"
#include "shared/base/cursor.h"
#include "shared/wire/arch.h"

#define MINI_DEBUGINFO_SECTION ".gnu_debugdata"

struct elf_segment {
    uint64_t elf_addr, file_offset, size;
    bool is_executable;
};

struct elf_section {
    const char *name;
    Elf_Scn *handle;
    GElf_Shdr header;
};

struct elf_file {
    int fd;       /* -1 if the file came from elf_file_adopt. */
    void *memory; /* NULL if the file came from elf_file_map. */
    Elf *elf;
    struct cursor bytes;
    bool is_symbol_list; /* If this is true, all the fields below are zero. */

    GElf_Ehdr header;
    const struct arch *arch; /* NULL if farstack does not know the architecture. */
    bool has_code, has_interpreter;
    uint64_t eh_frame_hdr_addr, dynamic_addr; /* 0 if the file has no such segment. */
    ARRAY(struct elf_segment) segments;
    ARRAY(struct elf_section) sections; /* Indexed by ELF section number. */
};

/* Maps a file into memory. Takes ownership of `fd`, even on failure. `name` is only for errors. */
struct elf_file *elf_file_map(int fd, const char *name, struct error *err);
/* Takes ownership of a malloc'd block. Returns NULL unless the block holds an ELF file. */
struct elf_file *elf_file_adopt(void *memory, size_t size);
void elf_file_destroy(struct elf_file *file); /* Accepts NULL. */
DEFINE_OWNED(elf_file)

bool elf_file_to_addr(const struct elf_file *file, uint64_t file_offset, uint64_t *elf_addr);
bool elf_file_to_offset(const struct elf_file *file, uint64_t elf_addr, uint64_t *file_offset);
bool elf_file_is_executable(const struct elf_file *file, uint64_t elf_addr);
/* Returns whether debuginfo that starts at this address describes code that the linker kept. */
bool elf_file_was_linked(const struct elf_file *file, uint64_t elf_addr);
/* Returns the bytes from the address to the end of its segment, or else a failed cursor. */
struct cursor elf_file_read(const struct elf_file *file, uint64_t elf_addr);

/* Returns the section with this name, or NULL if it is absent or its contents were stripped. */
const struct elf_section *elf_file_section(const struct elf_file *file, const char *name);
/* Like elf_file_section, but the name "info" finds .debug_info or .zdebug_info. */
const struct elf_section *elf_file_debug_section(const struct elf_file *file, const char *name);
/* Returns the raw bytes of the section with this name, or a failed cursor. */
struct cursor elf_file_contents(const struct elf_file *file, const char *name);
bool elf_section_is_code(const struct elf_section *section);
bool elf_section_is_plt(const struct elf_section *section);

uint64_t elf_file_symbol_addr(const struct elf_file *file, const GElf_Sym *symbol);
size_t elf_file_word_bytes(const struct elf_file *file);

/* Returns the value of the first entry with this DT_ tag in the dynamic segment, or 0. */
uint64_t elf_file_dynamic_value(const struct elf_file *file, uint64_t tag);
/* Finds the dynamic symbols and their strings through the dynamic segment, which works without
 * section headers. Returns data for gelf_getsym, or NULL. */
Elf_Data *elf_file_dynamic_symbols(const struct elf_file *file, struct cursor *strings);

/* Returns the file's MiniDebugInfo, which is a compressed ELF file with the symbols that are not in
 * .dynsym. Returns NULL if there is none, and also sets err if it is damaged. */
struct elf_file *elf_file_mini_debuginfo(const struct elf_file *file, struct error *err);
