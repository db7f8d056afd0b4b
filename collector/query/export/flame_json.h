/* A flame graph as the web page reads it; docs/http.md has the format. */
#pragma once
#include <stdio.h>

#include "collector/query/export/flame.h"

/* base may be NULL. */
void flame_json_write(const struct profile *profile, const struct profile *base,
                      struct flame_settings settings, FILE *out);
