/* Finds what each PLT stub calls, from the relocation of the GOT slot that it jumps by. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

struct plt_stub {
    uint64_t start, size;
    const char *name;       /* Borrowed from the file. NULL for a call to its own ifunc... */
    uint64_t resolver_addr; /* ...whose symbol is here. */
};

struct plt_stubs {
    ARRAY(struct plt_stub) list;
};

void plt_find_stubs(const struct elf_file *file, struct plt_stubs *stubs);
