/* Lists the source files that a binary's debuginfo names. */
#pragma once
#include "collector/inspector/child/image.h"

/* Writes the response to REQUEST_SOURCE_PATHS. The paths are spelled as those of frames are. */
void source_paths_write(struct buffer *out, struct image *image);
