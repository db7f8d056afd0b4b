/* Writes a profile in the format of pprof: a gzipped protocol buffer. Any thread. */
#pragma once
#include <stdio.h>

#include "collector/profile/profile.h"

/* The profile has PROFILE_LINES and is grouped by thread. The caller checks out for errors. */
bool pprof_write(const struct profile *profile, FILE *out, struct error *err);
