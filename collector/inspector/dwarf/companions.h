/* Reads a file's references to companions. Child process only. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/binary.h"

/* Fills the debuglink and the companion id. */
void companions_examine(struct elf_file *file, struct examination *found);

bool companions_dwz_of(const struct elf_file *file, struct companion *dwz);
bool companions_dwo_of(Dwarf_Die *unit, struct companion *dwo); /* False unless it is a skeleton. */
