/* Finds the hosts that should have samples, and for how long.
 *
 * A program that hangs leaves no samples, so a profile alone does not show its host, and a label of
 * its process seems to end. The agents' spans tell that the host was still being sampled. */
#pragma once
#include "collector/query/reports/context.h"

/* `profile` is grouped by host, and was loaded with the request's filter. This adds a group without
 * samples for each host that was sampled in the profile's range but has none, and lengthens the
 * time of a host on which a process's label fell silent. Afterwards any other group without samples
 * has no seconds. */
bool expected_hosts_add(struct report_context *context, struct profile *profile, struct error *err);
