/* The dynamic segment, which says what the loader needs even where section headers are gone. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

/* The value of the first entry with a DT_ tag, or 0. */
uint64_t dynamic_value(const struct elf_file *file, uint64_t tag);

/* The dynamic symbols, for gelf_getsym, and their strings. NULL if they cannot be found. */
Elf_Data *dynamic_symbols(const struct elf_file *file, struct cursor *strings);
