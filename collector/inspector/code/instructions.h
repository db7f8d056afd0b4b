/* What the machine code itself says with certainty: calls, and frames that have no CFI. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

/* Whether a call ends at the address. For a direct call this also sets target_addr. */
enum site_answer instructions_follow_call(const struct elf_file *file, uint64_t return_addr,
                                          uint64_t *target_addr);

/* Fills a zeroed rule for the instruction that is about to run at the address, if that is in a PLT
 * stub, sets a frame pointer up, or returns. */
bool instructions_rule(const struct elf_file *file, uint64_t elf_addr, struct unwind_rule *rule);

bool instructions_is_plt(const struct elf_section *section);

/* Calls visit for each stub of a PLT section, with the address of the GOT slot that it jumps by. */
typedef void plt_visitor(void *context, uint64_t start_addr, uint64_t end_addr, uint64_t slot_addr);
void instructions_each_plt_stub(const struct elf_file *file, const struct elf_section *plt,
                                plt_visitor *visit, void *context);
