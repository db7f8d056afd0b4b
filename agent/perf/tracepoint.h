/* Finds tracepoints in tracefs. */
#pragma once
#include <stdint.h>

#include "agent/model/plan.h"

/* Where tracefs is not mounted, this mounts it for a moment where nobody else can see it. */
bool tracepoint_find(const char *subsystem, const char *name, uint64_t *id, struct error *err);
/* path is SUBSYSTEM/NAME. The field must be a number of 4 or 8 bytes. */
bool tracepoint_find_field(const char *path, const char *name, struct raw_field *field,
                           struct error *err);
