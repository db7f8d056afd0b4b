/* Turns a symbol into the function's name as it appears in the source. */
#pragma once
#include "shared/base/buffer.h"

bool demangle_is_mangled(const char *symbol);

/* Appends the demangled name. It omits parameter types, Rust's hash, and the suffixes that a
 * compiler gives to clones and parts of a function, such as .cold. All parts of a function
 * therefore have the same name in every build. */
void demangle_append(struct buffer *out, const char *symbol, size_t length);
