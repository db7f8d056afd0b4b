/* The renderer's format for people: aligned columns, cut to fit when they go to a terminal.
 *
 * Wide characters are measured correctly if LC_CTYPE is a UTF-8 locale. */
#pragma once
#include "collector/table/render.h"

void aligned_write(struct renderer *renderer, const struct table *table);
