/* Hands a file's DWARF to libdw: only the sections that a purpose needs, since libdw inflates all
 * that it sees, and after doing what it cannot: zstd, and the relocations of a kernel module. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

enum debug_purpose {
    DEBUG_FOR_FRAMES,
    DEBUG_FOR_NAMES,
};

struct debug_sections {
    Dwarf *dwarf;
    size_t bytes; /* An estimate of the memory in use. */

    const struct elf_file *file;
    Elf *elf; /* A handle of its own, because its section headers are edited. */
    ARRAY(void *) copies;
};

/* The file must outlive the result. */
struct debug_sections *debug_sections_create(const struct elf_file *file,
                                             enum debug_purpose purpose, struct error *err);
void debug_sections_destroy(struct debug_sections *sections); /* Accepts NULL. */
DEFINE_OWNED(debug_sections)

/* The inflated contents of a section such as "line"; a failed cursor if there is none. */
struct cursor debug_sections_read(const struct debug_sections *sections, const char *name);
