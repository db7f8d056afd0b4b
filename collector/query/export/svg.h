/* Writes a flame graph as one self-contained SVG file. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* `selection` says which samples the profile holds. The caller checks the stream for write errors.
 */
void svg_write(const struct profile *profile, const char *selection, bool is_inverted, FILE *out);
