/* Reads .gopclntab of Go 1.16 and later, the table with which Go's runtime walks its own stacks. It
 * holds function names, lines, inlined calls and frame sizes, and stripping does not remove it. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/location.h"
#include "collector/model/unwind_rule.h"

struct go_table;

/* Returns NULL if the file has no such table. The caller frees the result before the file. */
struct go_table *go_table_create(const struct elf_file *file);

/* Fills frames, innermost first, and returns their number, which is 0 outside the table's
 * functions. It sets only function, file and the lines. The strings are borrowed from the file. */
size_t go_table_frames(const struct go_table *table, uint64_t elf_addr, struct frame *frames,
                       size_t capacity);

/* Visits each source file. The directory is NULL. */
void go_table_each_file(const struct go_table *table,
                        void (*visit)(void *context, const char *directory, const char *file),
                        void *context);

/* Fills a zeroed rule and sets the function's start. Returns false if the table has no frame size
 * for the address. */
bool go_table_rule(const struct go_table *table, uint64_t elf_addr, struct unwind_rule *rule,
                   uint64_t *function_addr);
