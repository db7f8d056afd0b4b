/* Makes a function's name and line table from the parts that objects.h locates. */
#pragma once
#include "agent/runtimes/runtime.h"

bool ruby_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                 struct runtime_function *out);
