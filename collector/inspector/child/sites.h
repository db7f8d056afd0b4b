/* Answers a request for sites, in the child. protocol.h gives the format. */
#pragma once
#include "collector/inspector/child/image.h"
#include "shared/base/buffer.h"

void sites_answer(struct image *image, struct cursor offsets, struct buffer *reply);
