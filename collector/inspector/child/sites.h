/* Describes locations for the unwinder: finds the unwind rule of each, the start of its function,
 * and whether a call instruction precedes it. */
#pragma once
#include "collector/inspector/child/image.h"

/* Appends the response to REQUEST_SITES: the unwind rule and function of each location. */
void sites_write(struct buffer *out, struct image *image, const struct location *locations,
                 size_t count);
