/* Draws a profile as a flame graph in one self-contained SVG file. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* An inverted graph has the leaf functions next to its root. Write errors are left on the
 * stream. */
void svg_write(const struct profile *profile, bool is_inverted, FILE *out);
