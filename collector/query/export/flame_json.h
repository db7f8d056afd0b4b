/* Writes a flame graph as the JSON that the web page reads. docs/http.md has the format. */
#pragma once
#include <jansson.h>

#include "collector/query/export/flame.h"

/* `profile` and `base` are those that the graph was built from. The caller checks the stream for
 * write errors. */
void flame_json_write(const struct flame *flame, const struct profile *profile,
                      const struct profile *base, FILE *out);

/* Returns a new array of the graph's distinct frames, and stores in `numbers` the index of each
 * node's frame. */
json_t *flame_json_frames(const struct flame *flame, uint64_t *numbers);
