/* Finds tracepoints in tracefs. */
#pragma once
#include <stdint.h>

#include "shared/error.h"

/* Where tracefs is not mounted, this mounts it for a moment where nobody else can see it. */
bool tracepoint_find(const char *subsystem, const char *name, uint64_t *id, struct error *err);
