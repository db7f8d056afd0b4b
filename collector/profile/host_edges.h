/* Finds how long each host ran what a comparison selects.
 *
 * Spans say so for a label. A service, a container or a program has none, and in a rolling
 * deployment each host runs it for a different part of the range. A host's time then runs from its
 * first selected sample to its last, as sampled_time.h does for the whole selection. */
#pragma once
#include "collector/profile/sampled_time.h"

/* For each group, the first and the last bucket in which that host has selected samples. Their
 * `weight` and `is_shared` describe that host alone. A zeroed struct is empty. */
struct host_edges {
    ARRAY(struct edge_pair { struct selected_bucket first, last; }) hosts;
};

void host_edges_deinit(struct host_edges *edges);

/* Returns whether the request is grouped by host, trims seconds and selects a part of each host. */
bool host_edges_are_needed(const struct profile_request *request);
/* Adds one host's part of a bucket. A source may leave out all parts but the first and the last. */
void host_edges_add(struct host_edges *edges, uint32_t group, const struct selected_bucket *part);
/* Sets the seconds of the profile's groups. Call it after sampled_time_count, and then limit each
 * host to the time in which it was sampled. */
void host_edges_trim(const struct host_edges *edges, const struct builder *builder,
                     const selected_buckets *buckets);
