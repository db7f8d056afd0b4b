/* Draws a profile as a flame graph in one SVG file that needs nothing else. Any thread. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* An inverted graph has the leaves next to its root. The caller checks out for errors. */
void svg_write(const struct profile *profile, bool is_inverted, FILE *out);
