/* Finds the stubs of a file's PLTs, and what each one calls. A stub jumps through a slot in the
 * GOT, and the relocation of that slot names the target. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

struct plt_stub {
    uint64_t start, size;
    /* The target's name, which is borrowed from the file. It is NULL if the target is one of the
     * file's own ifuncs, and then resolver_addr is the address of that ifunc's resolver. */
    const char *name;
    uint64_t resolver_addr;
};

struct plt_stubs {
    ARRAY(struct plt_stub) list;
};

void plt_find_stubs(const struct elf_file *file, struct plt_stubs *stubs);
