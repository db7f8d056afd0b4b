/* Writes a table for people to read, in aligned columns. On a terminal, text is shortened to fit.
 * Wide characters are measured correctly only if LC_CTYPE is a UTF-8 locale. */
#pragma once
#include "collector/table/render.h"

/* Writes the table's rows, with headings if they are the first of the result. See render_part. */
void aligned_write(struct renderer *renderer, const struct table *table);

/* These two shorten C++ and Rust names without cutting off the end, which tells one from another.
 * The web page follows the same rules in core/format.js. */

/* Empties template argument lists in place: "map<int, long>::find" becomes "map<>::find". */
void abbreviate_templates(char *text);
/* Skips outer scopes, such as "std::", until the rest of the name has at most max_bytes or has no
 * scope left. Returns that rest. */
const char *abbreviate_scopes(const char *name, size_t max_bytes);
