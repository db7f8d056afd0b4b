/* Maps the addresses of one DWARF unit to source lines.
 *
 * libdw's own line table is not used because it gives wrong lines after --gc-sections. The linker
 * leaves the rows of a discarded function at address 0 and up, and libdw sorts all rows of a unit
 * together, so those rows end up between the rows of real code. This reader keeps the sequences
 * apart and drops the discarded ones. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

struct line_row {
    uint64_t elf_addr;
    uint32_t file, line; /* The file is an index for dwarf_filesrc. */
    uint32_t discriminator;
};

/* A struct of all zeroes is an empty table. */
struct line_table {
    ARRAY(struct line_row) rows;
    struct ranges sequences; /* The value of each range is an index into starts. */
    /* The index of each sequence's first row, followed by the number of rows. */
    ARRAY(size_t) starts;
};

/* Reads a DWARF line program, up to any damage. Returns how many bytes of memory the table uses. */
size_t line_table_read(struct line_table *table, const struct elf_file *file, struct cursor in);
void line_table_deinit(struct line_table *table);

/* Returns the row that covers the address, or NULL. */
const struct line_row *line_table_find(const struct line_table *table, uint64_t elf_addr);
