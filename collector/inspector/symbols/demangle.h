/* Turns a symbol into the function's name as it appears in the source. */
#pragma once
#include "shared/base/buffer.h"

/* Most manglings are recognised by their form. The others make names that a C function may have
 * too, such as a__b, so they are undone only if something else shows the language. */
enum mangling {
    MANGLING_BY_FORM,
    MANGLING_GNAT,
    MANGLING_INTEL_FORTRAN,
};

/* Returns whether the symbol has the form of a name that includes its scopes. */
bool demangle_is_mangled(const char *symbol);

/* Appends the demangled name. It omits parameter types, Rust's hash, OCaml's number, and the
 * suffixes that a compiler gives to clones and parts of a function, such as .cold. All parts of a
 * function therefore have the same name in every build. */
void demangle_append(struct buffer *out, const char *symbol, size_t length, enum mangling mangling);
