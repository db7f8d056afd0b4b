/* Reads one table of call frame information (CFI), which is either .eh_frame or .debug_frame. */
#pragma once
#include "collector/inspector/dwarf/debug_sections.h"
#include "collector/model/unwind_rule.h"

/* A struct of all zeroes is an empty table. */
struct cfi {
    /* The ELF addresses of each function that the table describes. A range's value is 1 if its FDE
     * is empty, and so claims that the function never moves the stack pointer. */
    struct ranges functions;
    const struct elf_file *file;
    Dwarf_CFI *handle;
    struct debug_sections *sections; /* Set only for .debug_frame, and then it owns the handle. */
};

/* These fill an empty table, unless the file has no such section. If .debug_frame exists but cannot
 * be read, err is set. The file must outlive the table. */
void cfi_read_eh_frame(struct cfi *cfi, const struct elf_file *file);
void cfi_read_debug_frame(struct cfi *cfi, const struct elf_file *file, struct error *err);
void cfi_deinit(struct cfi *cfi);
size_t cfi_bytes(const struct cfi *cfi);

/* Fills in `rule`, which must be zeroed. Returns false unless the CFI for the address gives both
 * the CFA and the return address. */
bool cfi_rule(struct cfi *cfi, uint64_t elf_addr, struct unwind_rule *rule);
