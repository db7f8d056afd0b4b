/* Finds the functions, inlined calls and source lines at an address. Child process only.
 *
 * Only the units' ranges are read at the start. A unit is indexed when an address first falls into
 * it, and a function's inlined calls likewise. Companions come from the parent; without one that
 * an address needs, it gets a line and no inlined calls. */
#pragma once
#include "collector/inspector/dwarf/companions.h"
#include "shared/base/buffer.h"

struct source_frame {
    Dwarf_Die function;
    const char *file, *directory; /* Each may be NULL. A relative file is under the directory. */
    uint32_t line;
    bool has_function; /* Assembly may have only lines. */
};

struct dwarf_index;

/* The file must outlive the result. */
struct dwarf_index *dwarf_index_create(const struct elf_file *file,
                                       const struct companion_source *companions,
                                       struct error *err);
void dwarf_index_destroy(struct dwarf_index *index); /* Accepts NULL. */

/* Fills frames, innermost first, and returns how many: 0 if no unit covers the address. All but
 * the last are inlined. Where there are too many, the outermost inlined calls are left out. */
size_t dwarf_index_find(struct dwarf_index *index, uint64_t elf_addr, struct source_frame *frames,
                        size_t capacity);

/* Finds the namespace, type or function that a DIE is declared in. False at the top level. */
bool dwarf_index_parent(struct dwarf_index *index, Dwarf_Die *die, Dwarf_Die *parent);

/* Whether the dwz companion that was missing at the start can be had now. */
bool dwarf_index_dwz_has_arrived(const struct dwarf_index *index);

size_t dwarf_index_bytes(const struct dwarf_index *index);

/* The name of a function that DWARF describes, spelled as its demangled symbol would be. */

struct dwarf_name {
    const char *symbol;    /* Its mangled name, else its bare one; NULL if it has neither. */
    Dwarf_Die declaration; /* The DIE that says so, which all instances of the function share. */
};

/* Follows an instance to its abstract origin and its specification. */
struct dwarf_name dwarf_name_of(Dwarf_Die *die);

/* Appends the name with the namespaces and types around it. The symbol must not be NULL. */
void dwarf_name_append(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name);
