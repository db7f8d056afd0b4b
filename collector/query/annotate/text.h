/* Writes an annotation as a listing for people to read. */
#pragma once
#include "collector/query/annotation.h"

void annotation_write_text(const struct annotation *annotation, const char *function, FILE *out);
