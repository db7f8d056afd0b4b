/* Decodes the name, the file and the line table of one of CPython's code objects. */
#pragma once
#include "agent/runtimes/runtime.h"

/* This is `decode` of struct runtime. */
bool python_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out);
