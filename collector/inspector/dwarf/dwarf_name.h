/* The name of a function that DWARF describes, spelled as its demangled symbol would be. */
#pragma once
#include "collector/inspector/dwarf/dwarf_index.h"
#include "shared/base/buffer.h"

struct dwarf_name {
    const char *symbol;    /* Its mangled name, else its bare one; NULL if it has neither. */
    Dwarf_Die declaration; /* The DIE that says so, which all instances of the function share. */
};

/* Follows an instance to its abstract origin and its specification. */
struct dwarf_name dwarf_name_of(Dwarf_Die *die);

/* Appends the name with the namespaces and types around it. The symbol must not be NULL. */
void dwarf_name_append(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name);
