/* One binary in the child process: its files, and indexes that are built when first needed. */
#pragma once
#include "collector/inspector/cfi/cfi.h"
#include "collector/inspector/dwarf/dwarf_index.h"
#include "collector/inspector/go/go_table.h"
#include "collector/inspector/symbols/symbols.h"
#include "shared/wire/wire.h"

struct image;

/* An empty path means no file. Fails only if no file can be read. Without use_dwarf, no .debug
 * section is touched. */
struct image *image_create(const char *code_path, const char *names_path, bool use_dwarf,
                           enum code_kind kind, struct error *err);
void image_destroy(struct image *image); /* Accepts NULL. */

/* The file with the code if there is one, else the other. */
const struct elf_file *image_main_file(const struct image *image);
const char *image_problem(const struct image *image); /* What could not be read, or "". */
size_t image_bytes(const struct image *image);

/* The kernel's offsets count from _stext and a module's from its .text. For a symbol list,
 * addresses are offsets. */
bool image_to_addr(const struct image *image, uint64_t file_offset, uint64_t *elf_addr);
uint64_t image_to_offset(const struct image *image, uint64_t elf_addr); /* Or SITE_NO_OFFSET. */

/* These return NULL where the binary has none. */
struct cfi *image_cfi_at(struct image *image, uint64_t elf_addr, uint64_t *function_addr);
const struct symbol *image_symbol_at(struct image *image, uint64_t elf_addr);
struct dwarf_index *image_dwarf(struct image *image);
const struct go_table *image_go_table(struct image *image);

/* Looks again for a dwz companion that was missing. */
void image_seek_companion(struct image *image);

/* Fills a zeroed rule for an address without CFI, if the instructions of its function allow. */
bool image_infer_rule(struct image *image, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule);

/* The enum file_feature bits of one file. */
unsigned image_file_features(struct elf_file *file);
