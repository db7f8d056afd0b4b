/* Writes a profile in pprof's format, which is a gzipped protocol buffer. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* The profile must have the detail PROFILE_LINES and be grouped by thread. `selection` becomes its
 * comment. The caller checks the stream for write errors. */
bool pprof_write(const struct profile *profile, const char *selection, FILE *out,
                 struct error *err);
