/* One mapped ELF file or symbol list: its layout and sections. Child process only.
 *
 * A "file offset" is one in the file that ran, even if this is its separate debug file. An "ELF
 * address" is what the linker assigned, as symbols and DWARF use it. A kernel module is not linked
 * yet: its code sections get addresses here, as far apart as the kernel puts them. */
#pragma once
#include <elfutils/libdw.h>
#include <gelf.h>

#include "collector/inspector/elf/ranges.h"
#include "shared/base/cursor.h"
#include "shared/wire/arch.h"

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
    int fd;       /* -1 for a file in memory. */
    void *memory; /* NULL for a mapped file. */
    Elf *elf;
    struct cursor bytes;
    bool is_symbol_list; /* Then the fields below are empty. */

    GElf_Ehdr header;
    const struct arch *arch; /* NULL for one that farstack does not know. */
    bool has_code, has_interpreter;
    uint64_t eh_frame_hdr_addr, dynamic_addr; /* 0 if there is none. */
    ARRAY(struct elf_segment) segments;
    ARRAY(struct elf_section) sections; /* By their index. */
};

/* Takes ownership of the descriptor, even if it fails. The name is used only in the error. */
struct elf_file *elf_file_map(int fd, const char *name, struct error *err);
/* Takes a malloc'd block over. NULL unless it holds an ELF file. */
struct elf_file *elf_file_adopt(void *memory, size_t size);
void elf_file_destroy(struct elf_file *file); /* Accepts NULL. */
DEFINE_OWNED(elf_file)

bool elf_file_to_addr(const struct elf_file *file, uint64_t file_offset, uint64_t *elf_addr);
bool elf_file_to_offset(const struct elf_file *file, uint64_t elf_addr, uint64_t *file_offset);
bool elf_file_is_executable(const struct elf_file *file, uint64_t elf_addr);
/* Whether debuginfo that starts here is for code that the linker kept. */
bool elf_file_was_linked(const struct elf_file *file, uint64_t elf_addr);
/* The bytes from the address to the end of its segment; a failed cursor if the file lacks them. */
struct cursor elf_file_read(const struct elf_file *file, uint64_t elf_addr);

/* These find only sections whose contents are in the file. The second takes "info" for
 * .debug_info or .zdebug_info. */
const struct elf_section *elf_file_section(const struct elf_file *file, const char *name);
const struct elf_section *elf_file_debug_section(const struct elf_file *file, const char *name);
struct cursor elf_file_contents(const struct elf_file *file,
                                const char *name); /* Or a failed one. */
bool elf_section_is_code(const struct elf_section *section);

uint64_t elf_file_symbol_addr(const struct elf_file *file, const GElf_Sym *symbol);
size_t elf_file_word_bytes(const struct elf_file *file);

/* The dynamic segment, which says what the loader needs even where section headers are gone. */

/* The value of the first entry with a DT_ tag, or 0. */
uint64_t dynamic_value(const struct elf_file *file, uint64_t tag);

/* The dynamic symbols, for gelf_getsym, and their strings. NULL if they cannot be found. */
Elf_Data *dynamic_symbols(const struct elf_file *file, struct cursor *strings);

/* MiniDebugInfo: an ELF file with the symbols that .dynsym lacks, compressed into .gnu_debugdata.
 */

#define MINI_DEBUGINFO_SECTION ".gnu_debugdata"

/* NULL if the file has none, or if it is damaged, which also sets err. */
struct elf_file *mini_debuginfo_open(const struct elf_file *file, struct error *err);
