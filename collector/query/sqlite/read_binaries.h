/* Reads the list of binaries, and the companions that they lack. */
#pragma once
#include "collector/query/source.h"
#include "collector/query/sqlite/reader.h"

void read_binaries(struct reader *reader, struct table *table);
void read_needs(struct reader *reader, source_need_visitor *visit, void *context);
