/* Shortens the names of functions so that their end, which tells one from another, stays. The web
 * page follows the same rules in core/format.js. */
#pragma once
#include <stddef.h>

/* Empties template argument lists in place: "map<int, long>::find" becomes "map<>::find". */
void abbreviate_templates(char *text);
/* Skips outer scopes, such as "std::", until the rest of the name has at most max_bytes or has no
 * scope left. Returns that rest. A "::" between brackets does not end a scope. */
const char *abbreviate_scopes(const char *name, size_t max_bytes);
