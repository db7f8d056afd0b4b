/* Joins a unit of split DWARF with its skeleton in the binary, which has the unit's addresses. */
#pragma once
#include "collector/inspector/dwarf/debug_sections.h"
#include "collector/inspector/dwarf/split_file.h"
#include "shared/base/map.h"

/* The .dwo and .dwp files that a binary has used. A struct of all zeroes is an empty set. */
struct split_files {
    struct map by_inode;
    size_t bytes; /* An estimate of the heap memory of the files and their units. */
};

void split_files_deinit(struct split_files *files);

struct split_unit;

/* Opens the unit of a skeleton in `binary`, from the file that `fd` refers to, and closes `fd`.
 * Returns NULL if the file is damaged or lacks the unit. `files` must outlive the result. */
struct split_unit *split_unit_create(struct split_files *files, int fd,
                                     const struct debug_sections *binary, Dwarf_Die *skeleton);
void split_unit_destroy(struct split_unit *unit); /* Accepts NULL. */

Dwarf_Die split_unit_root(const struct split_unit *unit);
/* Adds a DIE's address ranges, except those that the linker discarded. */
void split_unit_add_ranges(const struct split_unit *unit, Dwarf_Die *die, struct ranges *ranges,
                           size_t value);
