/* Names code that the kernel generated: BPF programs and trampolines. The kernel reports each new
 * one; those that were there before are listed when a sample first lands outside known code.
 * All zeroes knows none. One thread at a time. */
#pragma once
#include "agent/model/system.h"
#include "agent/runtimes/code_index.h"

struct kernel_functions {
    struct code_index index;
    int64_t next_listing_ms, listing_interval_ms;
};

void kernel_functions_deinit(struct kernel_functions *functions);
void kernel_functions_note(struct kernel_functions *functions, const struct record_symbol *symbol);
/* NULL if there is none. Valid until the next call. */
const struct code_function *kernel_functions_find(struct kernel_functions *functions,
                                                  struct system *system, uint64_t runtime_addr);
