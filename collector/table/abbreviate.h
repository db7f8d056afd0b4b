/* Shortens C++ and Rust names for a narrow column. Merely cutting their end would drop the part
 * that tells them apart. The web page's core/format.js follows the same rules. */
#pragma once
#include <stddef.h>

/* Empties template argument lists in place: "map<int, long>::find" becomes "map<>::find". */
void abbreviate_templates(char *text);

/* The longest end of a name that follows a "::" and has at most that many bytes, or else the
 * shortest such end. It is the name itself if that has no scope. */
const char *abbreviate_scopes(const char *name, size_t bytes);
