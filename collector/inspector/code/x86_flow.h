/* Infers unwind rules for an x86-64 function by following it from its entry. That suits code from
 * which no certain path leads to a return, such as an endless loop or a call that never returns.
 *
 * The analysis follows every path from the function's entry. It gives a rule only where all paths
 * agree on the frame, and only if the stack is balanced at every return. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"
#include "shared/base/map.h"

/* To initialise the struct, zero it and set the file. */
struct x86_flow {
    const struct elf_file *file;
    struct ranges swept; /* The code that has been searched for functions. */
    uint64_t swept_bytes;
    ARRAY(uint64_t) entries; /* The sorted addresses of the functions that were found. */

    /* These fields cache the analysis of the most recent function. */
    struct range function;
    bool is_consistent;
    ARRAY(struct frame_state) states;
    struct map state_numbers; /* (address, is_return) -> index in `states`, plus one */
};

void x86_flow_deinit(struct x86_flow *flow);
size_t x86_flow_bytes(const struct x86_flow *flow);

/* Shrinks a range of code without CFI to the function that contains the address. Returns false if
 * no function is known to start at or before the address. */
bool x86_flow_find_function(struct x86_flow *flow, uint64_t elf_addr, struct range *code);

/* Fills a zeroed rule for the instruction that starts at the address, or, if is_return is set, for
 * the call that ends there. Returns false if the analysis gives no rule. */
bool x86_flow_rule(struct x86_flow *flow, const struct range *function, uint64_t elf_addr,
                   bool is_return, struct unwind_rule *rule);
