/* Prepares a file's DWARF sections and opens them with libdw.
 *
 * libdw decompresses every section that it sees, so this module hides those that the caller does
 * not need. It decompresses the others itself, and applies a kernel module's relocations. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

enum debug_purpose {
    DEBUG_FOR_FRAMES,
    DEBUG_FOR_NAMES,
    DEBUG_FOR_SPLIT_UNITS, /* The sections are only inflated, and `dwarf` stays NULL. */
};

struct debug_sections {
    Dwarf *dwarf;
    size_t bytes; /* An estimate of the heap memory in use. */

    const struct elf_file *file;
    Elf *elf; /* This is a second handle on the file, because its section headers get edited. */
    ARRAY(void *) copies;
};

/* The file must outlive the result. */
struct debug_sections *debug_sections_create(const struct elf_file *file,
                                             enum debug_purpose purpose, struct error *err);
void debug_sections_destroy(struct debug_sections *sections); /* Accepts NULL. */
DEFINE_OWNED(debug_sections)

/* Returns an inflated section, where "line" means .debug_line, or a failed cursor. */
struct cursor debug_sections_read(const struct debug_sections *sections, const char *name);
/* Does the same for one of sections->file's sections. */
struct cursor debug_sections_contents(const struct debug_sections *sections,
                                      const struct elf_section *section);
