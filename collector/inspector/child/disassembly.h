/* Lists the instructions of functions as text, for `farstack annotate`. */
#pragma once
#include "collector/inspector/child/image.h"

/* Writes the response to REQUEST_INSTRUCTIONS: the instructions of each function that holds one of
 * the locations, with its cold parts. If that is too much code, the first locations win. */
void disassembly_write(struct buffer *out, struct image *image, const struct location *locations,
                       size_t count);
