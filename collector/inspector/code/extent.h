/* Finds where a function ends, from its instructions. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

/* Returns the address after the first return or jump that no earlier branch leads past. It looks at
 * no more than 64 KiB of code. */
uint64_t extent_find_end(const struct elf_file *file, uint64_t start_addr);

/* The functions in code that has neither symbols nor CFI. A struct of all zeroes is empty. */
struct extents {
    struct ranges functions;
    uint64_t swept_bytes;
};

/* Returns the probable start of the function at an address within `code`. Once 16 MiB of a file
 * have been searched, or half a million functions found, it returns the address itself for any
 * further code. */
uint64_t extents_find_start(struct extents *extents, const struct elf_file *file,
                            const struct range *code, uint64_t elf_addr);
