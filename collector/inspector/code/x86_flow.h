/* Works unwind rules out from the instructions of an x86-64 function that has no CFI, as in musl.
 *
 * It follows every path from the function's entry, and gives rules only if the paths agree on the
 * frame at each instruction and every return finds the stack as the call left it. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

struct x86_flow;

/* The file must outlive the result. */
struct x86_flow *x86_flow_create(const struct elf_file *file);
void x86_flow_destroy(struct x86_flow *flow); /* Accepts NULL. */

/* Narrows a stretch of code without CFI to the function around the address. Functions are known by
 * the calls and pointers to them in that stretch. False if none starts before the address. */
bool x86_flow_find_function(struct x86_flow *flow, uint64_t elf_addr, struct range *code);

/* Fills a zeroed rule for the instruction that starts at the address, or the call that ends there.
 */
bool x86_flow_rule(struct x86_flow *flow, const struct range *function, uint64_t elf_addr,
                   bool is_return, struct unwind_rule *rule);

size_t x86_flow_bytes(const struct x86_flow *flow);
