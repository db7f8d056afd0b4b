/* Places a recording in wall-clock time. Its own clock normally counts from its machine's boot. */
#pragma once
#include "agent/import/recording.h"

/* What to add to its times to get Unix time. seen_ns is the latest time read so far. It may read a
 * file through once more. */
int64_t wall_time_offset_ns(const struct recording *recording, uint64_t seen_ns);
