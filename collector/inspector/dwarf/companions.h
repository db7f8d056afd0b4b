/* Companions are further files that hold a binary's debuginfo: a debuglink target, a dwz file or
 * split DWARF. This module reads the references to them. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/binary.h"

/* Supplies dwz files and split DWARF by their ids. The paths that a binary states are never opened.
 */
struct companion_source {
    /* Returns a descriptor that the caller closes, or -1 if the companion is missing. */
    int (*open)(void *context, const struct companion *companion);
    void *context;
};

/* Sets found->debuglink, and found->companion_id if the file is itself a dwz file. */
void companions_examine(struct elf_file *file, struct examination *found);

/* Returns whether the file refers to a dwz file. If so, sets fd to a descriptor that the caller
 * closes, or to -1 if the source is NULL or does not have that file. */
bool companions_open_dwz(const struct companion_source *source, const struct elf_file *file,
                         int *fd);

/* Returns whether the unit is the skeleton of a split unit, and if so describes that. */
bool companions_describe_dwo(Dwarf_Die *unit, struct companion *dwo);
