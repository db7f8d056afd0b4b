/* Names the code that the kernel generates: BPF programs and trampolines. The kernel writes a
 * record for each new function. Older functions are listed from the system when a sample falls
 * outside all known code. All zeroes is an empty set. One thread at a time. */
#pragma once
#include "agent/model/system.h"
#include "agent/runtimes/code_index.h"

struct kernel_functions {
    struct code_index index;
    int64_t next_listing_ms, listing_interval_ms;
};

void kernel_functions_note(struct kernel_functions *functions, const struct record_symbol *symbol);
/* Returns the function at an address, or NULL. It is valid until the next call. */
const struct code_function *kernel_functions_find(struct kernel_functions *functions,
                                                  struct system *system, uint64_t runtime_addr);
