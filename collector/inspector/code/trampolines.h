/* Recognises the return from a signal handler, the start of a makecontext coroutine, and the start
 * of a musl thread. They are matched by their exact bytes, because their CFI is missing or does not
 * cover the byte before them, where a return address is looked up. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

/* Returns whether the address is one that the kernel or makecontext puts on the stack as a return
 * address, although no call precedes it. */
bool trampolines_start_at(const struct elf_file *file, uint64_t elf_addr);

/* Fills in `rule`, which must be zeroed, if trampolines_start_at accepts the address, if it is
 * the end of a signal trampoline, or if it is the outermost return address of a musl thread.
 * Returns false otherwise. */
bool trampolines_rule(const struct elf_file *file, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule);
