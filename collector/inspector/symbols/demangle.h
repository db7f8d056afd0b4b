/* Turns a symbol into the name of the function that people wrote. */
#pragma once
#include "shared/base/buffer.h"

bool demangle_is_mangled(const char *symbol);

/* Appends the name without parameter types, Rust's hash, or the suffixes of a compiler's clones, so
 * that all parts of a function, in every build, share it. */
void demangle_append(struct buffer *out, const char *symbol, size_t length);
