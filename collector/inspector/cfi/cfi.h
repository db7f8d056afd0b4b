/* One table of call frame information, .eh_frame or .debug_frame. Child process only. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/unwind_rule.h"
#include "shared/wire/arch.h"
#include <elfutils/libdw.h>

struct cfi;

/* These return NULL if the file has no such table; err is set if it is unreadable. The file must
 * outlive the result. */
struct cfi *cfi_create_eh_frame(struct elf_file *file);
struct cfi *cfi_create_debug_frame(struct elf_file *file, struct error *err);
void cfi_destroy(struct cfi *cfi); /* Accepts NULL. */
DEFINE_OWNED(cfi)

/* The ELF addresses of each function that the table describes. */
const struct ranges *cfi_functions(const struct cfi *cfi);
size_t cfi_bytes(const struct cfi *cfi);

/* Fills a zeroed rule. False if the table has none for the address that can be followed. */
bool cfi_rule(struct cfi *cfi, uint64_t elf_addr, struct unwind_rule *rule);
