/* The function symbols of one binary, by address, with one name for each. Child process only. */
#pragma once
#include "collector/inspector/elf/elf_file.h"

struct symbol {
    uint64_t start, size; /* A size of 0 means that it reaches to the next symbol. */
    const char *name;     /* Not terminated, since a version or the next line may follow. */
    uint32_t name_length;
    bool is_plt_stub; /* Then the name is its target's. */
    bool is_verbatim; /* A JIT's name, which is not to be demangled. */
    bool is_exported, is_ifunc, is_global, is_old_version;
    uint64_t limit; /* The end of its section. */
};

struct symbols;

/* Either file may be NULL, and both must outlive the result. A symbol list's addresses are its
 * offsets. */
struct symbols *symbols_create(const struct elf_file *code, const struct elf_file *names);
void symbols_destroy(struct symbols *symbols); /* Accepts NULL. */

const struct symbol *symbols_find(const struct symbols *symbols, uint64_t elf_addr); /* Or NULL. */
/* Narrows a range around an address that has no symbol to the gap between symbols. */
void symbols_narrow_to_gap(const struct symbols *symbols, uint64_t elf_addr, struct range *gap);
/* Searches the file's .symtab, slowly. 0 if the name is not there. */
uint64_t symbols_address_of(const struct elf_file *file, const char *name);
size_t symbols_bytes(const struct symbols *symbols);
