/* Names locations: finds the functions, inlined calls, source files and lines at each one. */
#pragma once
#include "collector/inspector/child/image.h"

/* Appends the result of a request for names, in the format that protocol.h describes. */
void names_write(struct buffer *out, struct image *image, const struct location *locations,
                 size_t count);
