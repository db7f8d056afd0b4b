/* Finds the Ada and Intel Fortran functions of a binary, whose symbols could also be those of C. */
#pragma once
#include "collector/inspector/symbols/symbols.h"

/* Sets the `mangling` of the symbols, from what else the files' symbol tables have. `names` may be
 * NULL. */
void languages_mark_symbols(struct symbols *symbols, const struct elf_file *code,
                            const struct elf_file *names);
