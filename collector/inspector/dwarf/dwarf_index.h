/* Finds the function, the inlined calls and the source lines at an address, from DWARF.
 *
 * Creating an index reads only the address ranges of the units. A unit is indexed when an address
 * first falls into it, and so are a function's inlined calls. If an address needs a dwz file or
 * split DWARF that is missing, it gets a source line but no inlined calls. */
#pragma once
#include "collector/inspector/dwarf/companions.h"
#include "shared/base/buffer.h"

/* A frame as DWARF describes it, before its function's name has been looked up. */
struct source_frame {
    Dwarf_Die function; /* All zeroes for assembly code that has lines but no functions. */
    const char *file, *directory; /* Each may be NULL. A relative file is under the directory. */
    uint32_t line;
    uint32_t start_line;    /* Where the function is declared, or 0. */
    uint32_t discriminator; /* Tells apart the basic blocks of one line. */
};

struct dwarf_name {
    const char *symbol;    /* The mangled name, or else the unqualified name, or else NULL. */
    Dwarf_Die declaration; /* The DIE that has the name. All instances of the function share it. */
};

/* Lets split DWARF be checked against the binary's symbol table. */
struct function_ends {
    /* Returns where the function at this address ends, or 0 if that is not known. */
    uint64_t (*find)(void *context, uint64_t elf_addr);
    void *context;
};

struct dwarf_index;

/* `file` and `companions` must outlive the result. `companions` may be NULL. */
struct dwarf_index *dwarf_index_create(const struct elf_file *file,
                                       const struct companion_source *companions,
                                       struct error *err);
void dwarf_index_destroy(struct dwarf_index *index); /* Accepts NULL. */
size_t dwarf_index_bytes(const struct dwarf_index *index);

/* Fills frames, innermost first, and returns their number, or 0 if no unit covers the address. All
 * but the last are inlined calls, of which the outermost are left out if they do not fit. */
size_t dwarf_index_find(struct dwarf_index *index, uint64_t elf_addr,
                        const struct function_ends *ends, struct source_frame *frames,
                        size_t capacity);

/* Visits each file in the line tables, perhaps many times. The directory may be NULL. */
void dwarf_index_each_file(struct dwarf_index *index,
                           void (*visit)(void *context, const char *directory, const char *file),
                           void *context);
/* Appends the path of a source file, as frames show it. The directory may be NULL. */
void source_path_append(struct buffer *out, const char *directory, const char *file);

/* Returns whether a dwz file that was missing when the index was created is available now. */
bool dwarf_index_dwz_has_arrived(const struct dwarf_index *index);

bool dwarf_is_fortran(Dwarf_Die *die);
/* Finds the name of a function by following its DIE to its abstract origin and specification. */
struct dwarf_name dwarf_name_of(Dwarf_Die *die);
/* Appends the name with its enclosing namespaces and types, spelled as its demangled symbol would
 * be. name->symbol must not be NULL. */
void dwarf_name_append(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name);
