/* Derives the host, the events and the wall-clock time of an import from the recording's header. */
#pragma once
#include "agent/import/recording.h"
#include "agent/model/plan.h"

#define DESCRIBE_UNKNOWN_HOST "unknown"

/* Describes the recorded machine in the plan. A host name that the user gave is kept. */
void describe_host(const struct header *header, struct plan *plan);

/* Returns whether the event produces samples. The dummy event does not, and nor do the members of a
 * group in which only the leader samples. */
bool describe_takes_samples(const struct perf_event_attr *attr);
/* Returns the plan's event for one of the header's events. The caller frees its name. */
struct plan_event describe_event(const struct header *header, size_t index);

/* Returns the offset that converts the recording's times, which normally count from its machine's
 * boot, to Unix time. seen_ns is the latest time read so far. This may read a file a second time.
 * docs/import.md lists the rules under "Times". */
int64_t describe_wall_offset_ns(const struct recording *recording, uint64_t seen_ns);
