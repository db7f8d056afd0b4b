/* Turns what node_locate has found into a function's name and file. */
#pragma once
#include "agent/runtimes/runtime.h"

bool node_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                 struct runtime_function *out);
