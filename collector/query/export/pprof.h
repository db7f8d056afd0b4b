/* Writes a profile in pprof's format, which is a gzipped protocol buffer. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* The profile must have the detail PROFILE_LINES and be grouped by thread. The caller checks the
 * stream for write errors. */
bool pprof_write(const struct profile *profile, FILE *out, struct error *err);
