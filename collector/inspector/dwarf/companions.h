/* Companions are further files that hold a binary's debuginfo: a debuglink target, a dwz file or a
 * .dwo file. This module reads the references to them, and attaches .dwo files to libdw. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/binary.h"

/* Supplies dwz and .dwo files by their ids. The paths that a binary states are never opened. */
struct companion_source {
    /* Returns a descriptor that the caller closes, or -1 if the companion is missing. */
    int (*open)(void *context, const struct companion *companion);
    void *context;
};

/* Sets found->debuglink, and found->companion_id if the file is itself a dwz or .dwo file. */
void companions_examine(struct elf_file *file, struct examination *found);

/* Returns whether the file refers to a dwz file. If so, sets fd to a descriptor that the caller
 * closes, or to -1 if the source is NULL or does not have that file. */
bool companions_open_dwz(const struct companion_source *source, const struct elf_file *file,
                         int *fd);

/* If the unit is the skeleton of a split unit, replaces it with the full unit from its .dwo file,
 * and adds the size of that file to dwo_bytes. A .dwo file that does not match leaves the skeleton
 * in place. Returns false only if the .dwo file is missing, so that it is worth trying again. */
bool companions_attach_dwo(const struct companion_source *source, Dwarf_Die *unit,
                           size_t *dwo_bytes);
