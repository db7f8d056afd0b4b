/* The hosts of one side of a comparison. Dividing by them makes a canary comparable with a fleet.
 */
#pragma once
#include "collector/query/reports/context.h"

/* Finds the hosts of `profile`, which was loaded with `filter`, and describes them in a note and in
 * the summary. `side` is "base" or "to". Sets *hosts. */
bool side_hosts_load(struct report_context *context, const char *side, const struct filter *filter,
                     const struct profile *profile, struct side_hosts *hosts, struct error *err);
