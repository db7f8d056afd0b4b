/* Answers REQUEST_CODE_PROFILE. */
#pragma once
#include "collector/inspector/child/image.h"

/* Writes the response for the request that follows the paths, or sets `status` to the reason why
 * the binary can have no such profile. */
void code_profiles_write(struct buffer *out, struct image *image, struct cursor request,
                         struct error *status);
