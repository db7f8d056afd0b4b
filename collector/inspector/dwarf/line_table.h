/* One unit's map from addresses to source lines.
 *
 * libdw merges all sequences of a unit by address, so the rows of a function that the linker
 * discarded and left at 0 get between those of real code. This reader drops such sequences. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

struct line_row {
    uint64_t elf_addr;
    uint32_t file, line; /* The file is an index for dwarf_filesrc. */
};

/* All zeroes is an empty table. */
struct line_table {
    ARRAY(struct line_row) rows;
    struct ranges sequences; /* Each value indexes starts. */
    ARRAY(size_t) starts;    /* Each sequence's first row, and then the number of rows. */
};

/* Reads the line program at the cursor, up to any damage. */
void line_table_read(struct line_table *table, const struct elf_file *file, struct cursor in);
void line_table_deinit(struct line_table *table);

const struct line_row *line_table_find(const struct line_table *table,
                                       uint64_t elf_addr); /* Or NULL. */
size_t line_table_bytes(const struct line_table *table);
