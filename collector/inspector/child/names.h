/* Names locations: finds the functions, inlined calls, source files and lines at each one. */
#pragma once
#include "collector/inspector/child/image.h"

/* Appends the response to REQUEST_NAMES: the frames of each location (see protocol.h). */
void names_write(struct buffer *out, struct image *image, const struct location *locations,
                 size_t count);
