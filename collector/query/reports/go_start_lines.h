/* `go build -pgo` finds a call by its distance from the line on which its function starts. Release
 * 1 did not store that line, so for its samples the binary is read again. */
#pragma once
#include "collector/query/reports/context.h"

/* Completes the Go frames of the context's profile, which has the detail PROFILE_LINES. Adds a note
 * for a binary whose frames stay without start lines. */
void go_start_lines_complete(struct report_context *context);
