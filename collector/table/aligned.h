/* Writes a table for people to read, in aligned columns. On a terminal, text is shortened to fit.
 * Wide characters are measured correctly only if LC_CTYPE is a UTF-8 locale. */
#pragma once
#include "collector/table/render.h"

/* Writes the table's rows, with headings if they are the first of the result. See render_part. */
void aligned_write(struct renderer *renderer, const struct table *table);
