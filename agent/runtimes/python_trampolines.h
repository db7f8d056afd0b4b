/* Describes the frames of CPython's perf trampolines, which Python itself describes late or never:
 * it holds back its jitdump until it exits, and a perf map has no unwind tables. */
#pragma once
#include "agent/runtimes/jit_file.h"

/* Returns whether an address in a named function is the return address of a trampoline's call. */
bool python_trampoline_is_named(const struct jit_code *code, uint64_t runtime_addr);
/* Returns the same for any address, by reading the code from the process. */
bool python_trampoline_is_in_memory(uint32_t pid, uint64_t runtime_addr);

/* Sets the unwind table for such a return address. It holds for any offset in the code. */
void python_trampoline_set_table(struct jit_code *code);
