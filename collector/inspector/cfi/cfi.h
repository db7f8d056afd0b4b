/* Reads one table of call frame information (CFI), which is either .eh_frame or .debug_frame. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"

struct cfi;

/* These return NULL if the file has no such table. If .debug_frame exists but cannot be read, err
 * is set as well. The file must outlive the result. */
struct cfi *cfi_create_eh_frame(struct elf_file *file);
struct cfi *cfi_create_debug_frame(struct elf_file *file, struct error *err);
void cfi_destroy(struct cfi *cfi); /* Accepts NULL. */
DEFINE_OWNED(cfi)

/* Returns the range of ELF addresses of each function that the table describes. */
const struct ranges *cfi_functions(const struct cfi *cfi);
size_t cfi_bytes(const struct cfi *cfi);

/* Fills a zeroed rule. Returns false unless the table says where the CFA and the return address are
 * at this address. */
bool cfi_rule(struct cfi *cfi, uint64_t elf_addr, struct unwind_rule *rule);
