/* Reads a file's references to companions. Child process only. */
#pragma once
#include "collector/inspect/companion.h"
#include "collector/inspect/elf_file.h"

/* Fills the debuglink and the companion id. */
void companions_examine(struct elf_file *file, struct examination *found);

bool companions_dwz_of(const struct elf_file *file, struct companion *dwz);
bool companions_dwo_of(Dwarf_Die *unit, struct companion *dwo); /* False unless it is a skeleton. */
