/* Takes apart the names that runtimes write to perf maps and jitdumps, so that a function has one
 * name whatever tier runs it. docs/generated-code.md lists the forms. */
#pragma once
#include "collector/model/location.h"
#include "shared/base/buffer.h"

/* Returns the frame with a plain function name, the raw name as its symbol, and the file, line and
 * language that the raw name gives. A frame whose name has no known form is returned as it is. The
 * result borrows from the argument and from `storage`, which is overwritten. */
struct frame jit_name_tidy(struct frame frame, struct buffer *storage);
