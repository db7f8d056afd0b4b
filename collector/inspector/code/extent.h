/* Finds where a function ends, from its instructions. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

/* Returns the address after the first return or jump that no earlier branch leads past. It looks at
 * no more than 64 KiB of code. */
uint64_t extent_find_end(const struct elf_file *file, uint64_t start_addr);
