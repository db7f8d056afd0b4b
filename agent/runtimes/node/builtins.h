/* Finds V8's builtins in a binary that may be stripped, and learns from their code where the
 * isolate records its calls. Those offsets depend on the options of the build. */
#pragma once
#include "agent/runtimes/image.h"
#include "agent/runtimes/node/layout.h"

/* Fills the layout's ranges of code and its offsets in the isolate. */
bool node_find_builtins(const struct image *image, struct node_layout *layout);
