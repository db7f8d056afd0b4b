/* Reads the list of binaries, and the companions that they lack. */
#pragma once
#include "collector/query/source.h"
#include "collector/query/sqlite/reader.h"

void read_binaries(struct reader *reader, struct table *table);

/* Visits each companion that is lacking, with the path at which an agent saw its binary. */
typedef void need_visitor(void *context, const char *binary_path,
                          const struct companion *companion);
void read_needs(struct reader *reader, need_visitor *visit, void *context);
