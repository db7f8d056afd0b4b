/* The procedure that loads a profile, which is the same for every source.
 *
 * Stores keep their samples in time buckets. A source supplies the steps that read raw rows, and
 * profile_load_run decides which of them a request needs. It also creates the groups by time, and
 * works out how many seconds the profile and each group cover.
 *
 * Samples are first added up by stack, so that only the stacks that occur are read and filtered,
 * each of them once. A grouped profile then takes a second pass over the samples. That is cheaper
 * than keeping a sum for every pair of group and stack during the first pass.
 *
 * The steps return no errors. A source records its first failure, reads no more rows after it, and
 * reports it when the load is over. */
#pragma once
#include "collector/profile/host_edges.h"

/* Set the builder's request and profile, and leave everything else zeroed. */
struct profile_load {
    struct builder builder;
    selected_buckets buckets; /* In order of time. */
    struct sampled_time time;
    struct watch *host_watches; /* How long each host was sampled, if grouped by host. */
    struct host_edges edges;    /* The source fills this in any step, if host_edges_are_needed. */
};

/* The steps run in this order, and each gets the context that was passed to profile_load_run. */
struct load_steps {
    /* Fills `buckets`. If it finds none, no other step runs. */
    void (*select_buckets)(void *context);
    /* Gives the builder each stack that occurs in the selected samples, with its total cost. */
    void (*read_stacks)(void *context);
    /* Calls builder_add_cost for all samples. It runs if the profile has groups or no stacks. */
    void (*read_group_costs)(void *context);
    /* Reports how long each host was being sampled, through profile_load_add_host_time. It runs
     * only if the profile is grouped by host. */
    void (*read_host_times)(void *context);
    /* A source that knows nothing of these two leaves them NULL. */
    /* Sets the profile's surplus_samples, and has_imported_overlap if the source can tell. */
    void (*read_overlaps)(void *context);
    /* Calls sampled_time_add for the selected hosts' spans within profile_load_range. It may leave
     * out those of processes unless sampled_time_needs_labels. It runs only if spans are needed. */
    void (*read_spans)(void *context);
};

void profile_load_run(struct profile_load *load, const struct load_steps *steps, void *context);
void profile_load_deinit(struct profile_load *load);

/* Returns the time from the start of the first selected bucket to the end of the last. */
struct interval profile_load_range(const struct profile_load *load);

/* Records that one host was sampled for watched_ms during an interval of one or more time buckets.
 * `group` is the host's index in profile->groups. A host's intervals must come in order of time. */
void profile_load_add_host_time(struct profile_load *load, uint32_t group, int64_t time,
                                int64_t duration, int64_t watched_ms);

/* Returns the group that contains a time, in a profile that is grouped by time. */
static inline uint32_t profile_group_at(const struct profile *profile, int64_t time)
{
    return (uint32_t)((time - profile->groups.items[0].time) / profile->step_s);
}
