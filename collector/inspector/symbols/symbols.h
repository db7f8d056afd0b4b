/* Indexes the function symbols of one binary by address, and chooses one name for each function. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/inspector/symbols/demangle.h"

struct symbol {
    /* A size of 0 means that the symbol extends to the next symbol, but not beyond `limit`. */
    uint64_t start, size;
    const char *name; /* Not always NUL-terminated, because it points into the file. */
    uint32_t name_length;
    bool is_plt_stub; /* For a PLT stub, the name is that of the function it calls. */
    bool is_verbatim; /* The name comes from a JIT, and must not be demangled. */
    bool is_exported, is_ifunc, is_global, is_old_version;
    uint8_t mangling; /* An enum mangling. */
    uint64_t limit;   /* The address at which a symbol without a size ends at the latest. */
};

static inline bool symbol_is_cold_part(const struct symbol *symbol)
{
    return memmem(symbol->name, symbol->name_length, ".cold", 5) != NULL;
}

/* A struct of all zeroes is an empty index. */
struct symbols {
    ARRAY(struct symbol) list;
    struct ranges ranges, stubs; /* The value of each range is an index into the list. */
};

/* Indexes the symbols of both files, which must outlive the index. `names` may be NULL. */
void symbols_read(struct symbols *symbols, const struct elf_file *code,
                  const struct elf_file *names);
void symbols_deinit(struct symbols *symbols);

/* Returns the symbol that covers the address, or NULL. */
const struct symbol *symbols_find(const struct symbols *symbols, uint64_t elf_addr);
/* Returns the address of the symbol with this name, or 0. It scans the file's whole .symtab. */
uint64_t symbols_address_of(const struct elf_file *file, const char *name);
size_t symbols_bytes(const struct symbols *symbols);
