/* The table by which Go's runtime walks its own stacks (.gopclntab), which stripping leaves: names,
 * lines, inlined calls and frame sizes. Go 1.16 and later. Child process only. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/location.h"
#include "collector/model/unwind_rule.h"

struct go_table;

/* NULL if the file has none. The file must outlive the result. */
struct go_table *go_table_create(const struct elf_file *file);
void go_table_destroy(struct go_table *table); /* Accepts NULL. */
DEFINE_OWNED(go_table)

/* Fills frames, innermost first, and returns how many: 0 outside Go's functions. */
size_t go_table_frames(const struct go_table *table, uint64_t elf_addr, struct frame *frames,
                       size_t capacity);

/* Fills a zeroed rule and says where the function starts. */
bool go_table_rule(const struct go_table *table, uint64_t elf_addr, struct unwind_rule *rule,
                   uint64_t *function_addr);
