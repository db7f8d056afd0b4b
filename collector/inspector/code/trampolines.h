/* Code that is returned to although nothing called from it, or that has no caller: known by its
 * exact bytes, because its CFI is absent or does not cover the byte before it. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

/* Whether the address starts code that the kernel or makecontext plants as a return address. */
bool trampolines_start_at(const struct elf_file *file, uint64_t elf_addr);

/* Fills a zeroed rule if the address is such a start, or where a new thread of musl calls from. */
bool trampolines_rule(const struct elf_file *file, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule);
