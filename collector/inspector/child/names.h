/* Answers a request for names, in the child. inspect/protocol.h gives the format. */
#pragma once
#include "collector/inspector/child/image.h"
#include "shared/base/buffer.h"

void names_answer(struct image *image, struct cursor offsets, struct buffer *reply);
