/* Answers a request for the unwind rules of one JIT function, from its table in a jitdump. */
#pragma once
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

/* Reads the rest of a REQUEST_JIT_SITES from `in`, and appends the result. */
void jit_sites_write(struct buffer *out, struct cursor in);
