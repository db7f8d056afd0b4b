/* Reads the list of binaries, and the companions that they lack. */
#pragma once
#include "collector/model/binary.h"
#include "collector/profile/source.h"
#include "collector/store/read/reader.h"

/* Visits each companion that is lacking, with the path at which an agent saw its binary. */
typedef void need_visitor(void *context, const char *binary_path,
                          const struct companion *companion);
void read_needs(struct reader *reader, need_visitor *visit, void *context);
