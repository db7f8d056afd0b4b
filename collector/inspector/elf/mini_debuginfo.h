/* MiniDebugInfo: an ELF file with the symbols that .dynsym lacks, compressed into .gnu_debugdata.
 */
#pragma once
#include "collector/inspector/elf/elf_file.h"

#define MINI_DEBUGINFO_SECTION ".gnu_debugdata"

/* NULL if the file has none, or if it is damaged, which also sets err. */
struct elf_file *mini_debuginfo_open(const struct elf_file *file, struct error *err);
